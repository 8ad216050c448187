"""From the log of a failed build to a cause and a fix."""
