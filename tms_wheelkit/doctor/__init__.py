"""The `doctor` command, which diagnoses this machine's CUDA set-up, and `env`, which provides a working one."""
