"""Compilers, sysroot, emulator, target Python and CUDA folder, kept in the cache."""
