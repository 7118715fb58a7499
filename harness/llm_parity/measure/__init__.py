"""A capture and the references in, measurements out. Verdicts are made in `checks`."""
