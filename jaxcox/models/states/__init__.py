"""Several causes and several states."""
