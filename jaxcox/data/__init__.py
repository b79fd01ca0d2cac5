"""Formulas, frames and arrays become one checked design. Only this layer validates data."""
