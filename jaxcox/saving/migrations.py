"""Older manifests, rewritten as the present format has them."""

from typing import Any

_WITHHELD = ["withheld"]
_WITH_REFERENCE = (
    "cox", "smooth_cox", "fine_gray", "varying_cox", "multi_state", "discrete", "kaplan_meier"
)  # fmt: skip
_WITH_TAIL = ("cox", "smooth_cox", "fine_gray", "varying_cox", "multi_state", "path_fit", "network")


def _reference(fields: dict[str, Any]) -> list[Any]:
    """Version 1 knows how many clusters there were, but not their sizes. They count as equal."""
    cluster = fields["_design"][1]["cluster"]
    if cluster is None or not fields.get("robust", fields.get("_robust")):
        return ["reference", {"scale": 1.0, "df": float("inf")}]
    df = cluster[1]["size"] - 1
    return ["reference", {"scale": (1 + 1 / df) ** 0.5, "df": float(df)}]


def from_version_1(model: list[Any]) -> None:
    """For a file without rows: add, in place, what version 2 keeps because it needs them."""
    tag, fields = model
    if tag in _WITH_REFERENCE:
        fields["_reference"] = _reference(fields)
    if tag in _WITH_TAIL:
        fields["_tail"] = _WITHHELD
    if tag == "multi_state":  # it does not say when follow-up ended
        fields["_ends"] = ["list", float("inf")]
    if tag == "path" and fields["_best"] is not None:
        from_version_1(fields["_best"])
