"""Scan C, C++ and CUDA as the preprocessor of an aarch64 build sees them.

`text.py` blanks out comments and strings, `faults.py` finds the faults in what is left, and `survey.py` works out
which files and macros can lead to one. `outline.py` reduces a file to those parts. `preprocess.py` then follows
each compilation through the outlines, with the macros of `macros.py` and `predefined.py`, to see which faults
it reaches.
"""
