"""Compiling, on both backends: setting the driver up, and reading what came of it."""
