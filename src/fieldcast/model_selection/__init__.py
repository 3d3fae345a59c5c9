"""Comparison of models and hyperparameter search."""
