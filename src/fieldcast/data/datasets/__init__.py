"""Simulated and benchmark datasets."""
