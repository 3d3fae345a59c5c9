"""Readers of long and wide tables."""
