"""Readers of gridded formats, and of station data that is stored as arrays."""
