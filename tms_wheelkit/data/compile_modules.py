"""Write bytecode for the Python that runs this. It is never imported.

Arguments: where the modules are, where their bytecode goes, and a file of their names.
"""

import importlib.util
import py_compile
import sys
from pathlib import Path

if __name__ == "__main__":
    source, output, names = sys.argv[1:]
    for name in Path(names).read_text("utf-8").splitlines():
        bytecode = f"{output}/{importlib.util.cache_from_source(name)}"
        by_date = py_compile.PycInvalidationMode.TIMESTAMP
        py_compile.compile(f"{source}/{name}", bytecode, name, invalidation_mode=by_date, quiet=2)
