"""Judges of replies, and the models and endpoints behind them."""
