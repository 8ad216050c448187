"""A model of glibc's ld.so, and the real one under the target's Python."""
