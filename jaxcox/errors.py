"""The warnings that jaxcox gives. Bad input raises `ValueError` or `TypeError`."""

import os
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class DataWarning(UserWarning):
    """Rows or columns were left out of a fit."""


class ConvergenceWarning(UserWarning):
    """A fit did not reach a finite optimum."""


class LoadError(ValueError):
    """A file is not a model that this jaxcox can load."""


def warn(warning: Warning) -> None:
    """Warn at the user's own line, however deep in the library the finding is made."""
    warnings.warn(warning, skip_file_prefixes=(_PACKAGE,))
