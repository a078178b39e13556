"""What a term may carry besides its Gaussian and its polynomial: one file for each kind of ``terms.Factor``."""
