"""Plans cases and runs them."""
