"""Provide compilers, CUDA, the emulator and the target's Python, and load wheels with them for real."""
