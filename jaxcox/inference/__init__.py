"""Core quantities with names attached."""
