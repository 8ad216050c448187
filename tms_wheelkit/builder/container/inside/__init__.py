"""Scripts that are copied into the container and run there. They import nothing from tms_wheelkit."""
