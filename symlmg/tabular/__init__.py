"""Finite systems and grids. Costs are only tables or callables here, so these solves check closed forms."""
