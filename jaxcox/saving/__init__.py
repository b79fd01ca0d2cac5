"""Fitted models in files that hold no code."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from jaxcox.checks import check_flag

type FilePath = str | PathLike[str]

WITHOUT_ROWS = (
    "This needs the model's rows, but it was saved without them. Fit it again, and use "
    "`save(path, include_data=True)`."
)


class Savable:
    """A result that `jaxcox.saving.kinds` lists."""

    def save(self, path: FilePath, include_data: bool = False) -> None:
        """Write the model to one file, which `jaxcox.load` reads. A failure leaves any old file.

        By default it holds the summary and what point predictions need. With `include_data` it
        also holds the rows, which standard errors of curves, residuals and the like need.
        """
        from jaxcox.saving.archive import write

        check_flag("include_data", include_data)
        write(self, path, bool(include_data))

    def _packed(self) -> dict[str, Any]:
        """Plain values for the fields that hold the user's own objects."""
        return {}

    @staticmethod
    def _unpacked(fields: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Those fields again. What it uses of `load`'s keywords, it takes out of `given`."""
        return {}


def load(
    path: FilePath,
    *,
    functions: Mapping[str, Any] | None = None,
    model: Any = None,
    classifier: Any = None,
) -> Any:
    """Read a model that `save` wrote. No code in the file is run.

    Args:
        path: The file.
        functions: By name, your own functions and modules that the formula uses.
        model: For a network of your own, a module of the same shape; its values are replaced.
        classifier: For `fit_discrete(classifier=)`, the fitted one, `fit.classifier`.
    """
    from jaxcox.saving.archive import read

    given = {"model": model, "classifier": classifier}
    return read(path, functions or {}, {k: v for k, v in given.items() if v is not None})
