"""Release automation: the build matrix and a project's first settings and workflow."""
