"""The STARIMA family of space-time models."""
