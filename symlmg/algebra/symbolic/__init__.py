"""Terms from SymPy, and back to SymPy and LaTeX."""
