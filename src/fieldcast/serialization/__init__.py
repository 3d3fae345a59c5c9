"""The model file format, and serialization for cluster workers."""
