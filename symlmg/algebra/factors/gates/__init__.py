"""Gates: the chance that up to three affine forms, blurred by Gaussian noise, each lie in a span."""
