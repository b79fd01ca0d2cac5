"""A design and the core become an immutable result."""
