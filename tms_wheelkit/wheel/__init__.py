"""Reading and writing wheel archives."""
