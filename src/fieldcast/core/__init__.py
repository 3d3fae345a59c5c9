"""Core data structures and interfaces."""
