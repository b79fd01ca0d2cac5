"""Effects that are splines in time or in a covariate."""
