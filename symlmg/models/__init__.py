"""Systems, policies and criteria. Each is checked once, when it is made."""
