"""Independent numerical checks of closed forms. Nothing here uses the Gaussian step."""
