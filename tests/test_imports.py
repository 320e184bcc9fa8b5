"""The direction of imports, as docs/architecture.md gives it."""

import ast

from helpers import REPO

# A part may import only from itself and from the lines above it.
LAYERS = [
    {"errors"},
    {"units", "finalizers"},
    {"options", "places", "progress"},
    {"format"},
    {"store"},
    {"augment"},
    {"sources"},
    {"conversion"},
    {"cache"},
    {"loading"},
    {"torch"},
    {"loader"},
    {"cli"},
    {"__init__", "__main__"},
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def imports():
    """Each importing file, its part, and the module that it imports, at any depth of the file."""
    for path in sorted((REPO / "fastimg").rglob("*.py")):
        place = path.relative_to(REPO / "fastimg")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{place} has a relative import"
                for alias in node.names:
                    module = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    yield place.as_posix(), place.parts[0].removesuffix(".py"), module


def test_imports_go_one_way():
    upward = set()
    for file, part, module in imports():
        package, target, *_ = [*module.split("."), "__init__"]
        if package == "fastimg" and target != part and RANK[target] >= RANK[part] and part != "cli":
            upward.add((file, target))
    # `Store.map` and `Store.filter`; and the version, which is in a module that imports nothing at once.
    assert upward == {
        ("store/store.py", "cache"),
        *((file, "__init__") for file in ("conversion/workers.py", "cache/libraries.py")),
    }


def test_only_the_torch_folder_imports_torch():
    assert {part for _, part, module in imports() if module.split(".")[0] in ("torch", "torchvision")} == {
        "torch"
    }
