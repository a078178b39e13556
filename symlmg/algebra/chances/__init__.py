"""The chance that a Gaussian lies in a half-space, a box or a triangle, right in the tails, in every field."""
