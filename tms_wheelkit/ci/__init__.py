"""Release automation on GitHub: the `init` and `matrix` commands, the action, and publishing."""
