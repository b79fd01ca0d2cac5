"""The warnings that jaxcox gives. Bad input raises `ValueError` or `TypeError`."""


class DataWarning(UserWarning):
    """Rows or columns were left out of a fit."""


class ConvergenceWarning(UserWarning):
    """A fit did not reach a finite optimum."""


class LoadError(ValueError):
    """A file is not a model that this jaxcox can load."""
