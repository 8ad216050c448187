"""Plan the changes that a wheel needs, then apply them."""
