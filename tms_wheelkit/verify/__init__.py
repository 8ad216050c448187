"""Judge a wheel from its facts."""
