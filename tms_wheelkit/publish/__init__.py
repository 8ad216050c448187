"""`index`: a static package index, and its front page."""
