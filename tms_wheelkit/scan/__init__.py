"""Find source that will not build or run on aarch64."""
