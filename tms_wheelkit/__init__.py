"""Build, repair and verify small CUDA wheels for aarch64 and x86_64."""
