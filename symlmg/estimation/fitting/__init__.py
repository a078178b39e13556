"""Maximum-likelihood values for the symbols of a system."""
