"""Cumulative time-varying coefficients."""
