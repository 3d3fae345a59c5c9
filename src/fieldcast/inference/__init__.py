"""Prediction with a fitted model: origins, distributions, kriging and imputation."""
