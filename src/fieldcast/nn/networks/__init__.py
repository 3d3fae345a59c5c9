"""The architectures. Each is one file and one row of the registry."""
