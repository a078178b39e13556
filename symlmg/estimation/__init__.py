"""Filters, smoothers and the controllers behind them."""
