"""The rules of docs/architecture.md that keep the package readable."""

import ast
import graphlib
import sys
from collections import Counter
from pathlib import Path

import pytest

import cache_dit
from tests.support.cases import counted, load

PACKAGE = Path(cache_dit.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in PACKAGE.rglob("*.py")
}
FEATURES = ("context", "cfg", "vae", "fsdp")


def imports(module):
    """The package's modules that this one imports, also inside functions."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in TREES else node.module for name in names}
    return found & TREES.keys() - {module}


def within(module, folder):
    return f"{module}.".startswith(f"cache_dit.{folder}.")


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert counts[PACKAGE] <= 9
    assert [folder.name for folder, count in counts.items() if count > 12 and folder.name != "legacy"] == []


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in TREES}).static_order()
    assert set(order) == TREES.keys()


def test_no_class_name_is_used_twice():
    names = Counter(node.name for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_few_signatures_say_any():
    functions = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    parts = [[part for part in (f.args, f.returns) if part] for f in functions]
    vague = sum(any(getattr(node, "id", "") == "Any" for part in own for node in ast.walk(part)) for own in parts)
    assert vague < len(functions) / 10


@pytest.mark.parametrize("feature", FEATURES)
def test_a_parallel_feature_imports_no_other(feature):
    own = [module for module in TREES if within(module, f"parallel.{feature}")]
    others = [f"parallel.{other}" for other in FEATURES if other != feature]
    assert own
    assert [(m, name) for m in own for name in imports(m) if any(within(name, other) for other in others)] == []


def test_only_the_entry_points_import_legacy():
    users = {m for m in TREES if not within(m, "legacy") and any(within(name, "legacy") for name in imports(m))}
    assert {module for module in users if not within(module, "cli")} == {"cache_dit", "cache_dit.api"}


def test_a_plain_cache_never_enters_legacy():
    pipe, entered = load("flux"), set()
    sys.setprofile(lambda frame, *_: entered.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        cache_dit.enable_cache(pipe)
        with cache_dit.override(speedup=2):
            counted(pipe, steps=4)
        cache_dit.summary(pipe)
        cache_dit.reset(pipe)
        cache_dit.disable_cache(pipe)
    finally:
        sys.setprofile(None)
    assert (str(PACKAGE / "api.py"), "enable_cache") in entered
    legacy = {name for path, name in entered if Path(path).is_relative_to(PACKAGE / "legacy")}
    assert legacy <= {"find_spec"}  # Python asks the finder of old paths about any module that it cannot find
