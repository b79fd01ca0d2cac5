"""Cox regression in JAX."""

import lazy_loader

from jaxcox.core import forks as _forks  # noqa: F401 (it must be there to hear of a fork)

__version__ = "0.1.0"

# The names stand in `__init__.pyi`. Someone who wants only the loss never imports pandas.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `import *` leaves out the subpackages, since those need extras.
__all__ = sorted(set(_names) - {"metrics", "neural", "plots", "sklearn"})
