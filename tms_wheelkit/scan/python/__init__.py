"""setup.py and other Python, read and never run."""
