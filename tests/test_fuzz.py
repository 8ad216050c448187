"""The fuzzers' targets work on their seeds, and the README lists them."""

import re
from pathlib import Path

import pytest

from fuzz import targets
from fuzz.seeds import seeds


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_target_passes_on_its_seeds(name):
    assert seeds(name)
    for seed in seeds(name):
        targets.TARGETS[name](seed)


def test_the_readme_lists_each_target():
    readme = Path(targets.__file__).with_name("README.md").read_text()
    assert re.findall(r"(?m)^\| `([\w-]+)` \|", readme) == list(targets.TARGETS)
