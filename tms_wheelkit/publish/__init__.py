"""The `index` command, which writes a static package index (a "site") with a front page."""
