"""The project to build: fetch it, copy and patch it, and read what it needs."""
