"""Read facts from ELF files, and edit those files."""
