"""Worker threads that compute as their caller would."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any

import jax

# `jax.enable_x64`, `jax.default_device`, `jax.default_matmul_precision` and their like.
_SETTINGS = [x for x in vars(jax).values() if isinstance(x, type(jax.enable_x64))]


class Workers(ThreadPoolExecutor):
    """A pool whose tasks keep the settings that JAX and NumPy hold for the submitting thread."""

    def submit[Result](
        self, function: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Future[Result]:
        values = [setting.value for setting in _SETTINGS]

        def task() -> Result:
            with ExitStack() as stack:
                for setting, value in zip(_SETTINGS, values, strict=True):
                    if setting.value != value:
                        stack.enter_context(setting(value))
                return function(*args, **kwargs)

        return super().submit(copy_context().run, task)
