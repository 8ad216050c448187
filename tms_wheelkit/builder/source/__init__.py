"""The project to build: fetching, copying and patching it, and reading what it needs."""
