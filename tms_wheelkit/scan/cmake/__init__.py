"""CMake files, run as far as they can be without a compiler."""
