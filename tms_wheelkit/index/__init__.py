"""Read package indexes, and resolve requirements to the files that pip would install."""
