"""Work out the facts about a wheel that both `verify` and `repair` need."""
