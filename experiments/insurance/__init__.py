"""A study of cancellations in a simulated portfolio, and its variant on one small table."""
