"""Check a wheel from its facts."""
