"""Compile modules to bytecode for the Python that runs this script. It is never imported.

Arguments: the directory with the modules, the directory for their bytecode, and a file that lists their paths.
"""

import importlib.util
import py_compile
import sys
from pathlib import Path

if __name__ == "__main__":
    source, output, module_list = sys.argv[1:]
    for name in Path(module_list).read_text("utf-8").splitlines():
        py_compile.compile(
            f"{source}/{name}",
            cfile=f"{output}/{importlib.util.cache_from_source(name)}",
            dfile=name,
            invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP,
            quiet=2,
        )
