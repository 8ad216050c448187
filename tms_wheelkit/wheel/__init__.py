"""Read and write wheels."""
