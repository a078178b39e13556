"""Local minimisation, over any field."""
