"""Plain data, and how it is stored."""
