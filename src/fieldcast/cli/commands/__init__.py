"""The commands, grouped by task."""
