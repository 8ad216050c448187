"""Read the log of a failed build, and find its cause and a fix."""
