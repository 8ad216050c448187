"""The compiler driver: the program that runs in place of gcc and nvcc during a build.

Start reading at `main.py`.

Each attempt gets a copy of this package, which also runs in containers. So it may use only the standard
library of Python 3.10. It starts once for each compiler call, so it avoids modules that are slow to import,
such as pathlib, dataclasses and subprocess.
"""
