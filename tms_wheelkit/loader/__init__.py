"""A model of glibc's ld.so, and of the libraries that a wheel may expect on the machine."""
