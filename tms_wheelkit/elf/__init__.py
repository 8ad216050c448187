"""Facts read from ELF files, and edits to them."""
