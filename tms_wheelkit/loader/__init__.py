"""A model of glibc's ld.so, and what it may expect of the machine."""
