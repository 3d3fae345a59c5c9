"""Temporal splits, backtests, metrics and significance tests."""
