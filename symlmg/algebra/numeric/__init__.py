"""Terms in floats: evaluation, bounds and generated code."""
