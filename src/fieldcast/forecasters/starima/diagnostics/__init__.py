"""Correlograms and statistical tests for identifying a space-time model."""
