"""Reproduction of the papers' experiments."""
