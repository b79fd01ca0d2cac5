"""Imports run one way."""

import ast

from tests.support import HERE

PACKAGE = HERE.parent / "jaxcox"
LAYERS = [
    {"checks", "errors", "ordering", "round_off"},
    {"times"},
    {"core", "data"},
    {"devices", "saving"},
    {"inference"},
    {"plots"},
    {"metrics"},
    {"models"},
    {"neural", "sklearn", "simulation", "__init__"},
]


def imports():
    """The importing part of the package, the module imported, and whether that is at the top."""
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield part, node.module, node in tree.body
            elif isinstance(node, ast.Import):
                yield from ((part, name.name, node in tree.body) for name in node.names)


def test_a_layer_imports_only_those_below_it():
    rank = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    upwards = {
        (part, other, at_top)
        for part, module, at_top in imports()
        if module.startswith("jaxcox.") and (other := module.split(".")[1]) != part
        if rank[other] >= rank[part]
    }
    # A result's `plot` method fetches its figure when called, since matplotlib is an extra.
    assert upwards <= {("inference", "plots", False)}


def test_the_core_imports_no_frames_or_figures():
    used = {module.split(".")[0] for part, module, _ in imports() if part == "core"}
    assert not used & {"pandas", "formulaic", "matplotlib", "sklearn", "scipy", "tqdm"}
