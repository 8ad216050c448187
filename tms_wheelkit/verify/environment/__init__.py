"""Check packages that are installed together: those of a requirements file, or of a virtual environment."""
