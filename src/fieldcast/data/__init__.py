"""Conversion between user Datasets and model arrays, and statistics of the data."""
