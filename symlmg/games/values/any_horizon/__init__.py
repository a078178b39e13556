"""Values over a number of steps that is a symbol, or infinite."""
