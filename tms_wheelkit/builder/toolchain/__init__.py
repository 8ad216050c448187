"""The toolchain backend, which needs no container: the target's Python is emulated, and compilers run natively."""
