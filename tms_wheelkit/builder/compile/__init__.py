"""Compiling, on both backends: set up the compiler driver, and read its records afterwards."""
