"""Settings: their keys, their values, and where they come from."""
