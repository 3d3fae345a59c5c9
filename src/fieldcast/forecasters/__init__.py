"""Forecasters, transforms, and the builder that combines them into a pipeline."""
