"""What the pytest plugin does, once a suite is in use."""
