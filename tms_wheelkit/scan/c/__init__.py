"""C, C++ and CUDA, as the preprocessor of an aarch64 build sees them."""
