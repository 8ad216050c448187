"""One file per family of checks; each check is a function from facts to findings."""
