"""Survival in discrete time."""
