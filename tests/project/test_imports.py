"""The direction of imports, as docs/architecture.md gives it."""

import ast
import graphlib

from helpers import REPO

# A part may import only from itself and from the lines above it.
LAYERS = [
    {"errors", "version"},
    {"system"},
    {"options"},
    {"format", "network"},
    {"decoding"},
    {"augment"},
    {"store"},
    {"sources"},
    {"conversion"},
    {"cache"},
    {"map"},
    {"access"},
    {"loading"},
    {"hooks"},
    {"torch"},
    {"loader", "launch"},
    {"cli"},
    {"__init__", "__main__"},
]
RANK = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
TORCH_LAYERS = [
    {"images", "report", "devices"},
    {"parts"},
    {"fusion"},
    {"samples"},
    {"serving"},
    {"datasets"},
    {"loader_source", "accelerated", "recipes"},
    {"sampler"},
]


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
    assert upward == set()


def test_imports_within_torch_go_one_way():
    rank = {part: rank for rank, parts in enumerate(TORCH_LAYERS) for part in parts}
    pairs = {
        (file.split("/")[1].removesuffix(".py"), module.split(".")[2])
        for file, part, module in imports()
        if part == "torch" and module.startswith("fastimg.torch.")
    }
    assert ("serving", "fusion") in pairs
    assert [(part, target) for part, target in pairs if part != target and rank[target] >= rank[part]] == []


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    files = {path.relative_to(REPO / "fastimg").as_posix() for path in (REPO / "fastimg").rglob("*.py")}
    graph = {file: set() for file in files}
    for file, _, module in imports():
        package, *parts = module.split(".")
        prefixes = (parts[:count] for count in range(len(parts), -1, -1) if package == "fastimg")
        names = (
            name for own in prefixes for name in ("/".join(own) + ".py", "/".join([*own, "__init__.py"]))
        )
        graph[file] |= {next((name for name in names if name in files), file)} - {file}
    assert "store/base_store.py" in graph["access/store.py"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the files


def test_only_two_folders_import_torch():
    assert {part for _, part, module in imports() if module.split(".")[0] in ("torch", "torchvision")} == {
        "hooks",
        "torch",
    }
