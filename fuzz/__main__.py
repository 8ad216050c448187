"""python -m fuzz TARGET CORPUS [libFuzzer flags | INPUT...]"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tms_wheelkit", "packaging"], enable_loader_override=False):
    from fuzz.targets import TARGETS

from fuzz.seeds import seeds

if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m fuzz {{{','.join(TARGETS)}}} CORPUS [libFuzzer flags | INPUT...]")
name, corpus, *flags = sys.argv[1:]
Path(corpus).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds(name)):
    Path(corpus, f"seed-{number}").write_bytes(seed)
defaults = ["-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={Path(corpus).absolute()}-"]
replays = any(not flag.startswith("-") for flag in flags)
atheris.Setup([sys.argv[0], *defaults, *flags, *([] if replays else [corpus])], TARGETS[name])
atheris.Fuzz()
