"""The manual lists every code that a note can have, and no other."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def codes_in(source):
    """The first arguments of `warn_once` and `fall_back`. One that is starred is a pair that the module returns."""
    nodes = list(ast.walk(ast.parse(source)))
    calls = [
        node for node in nodes if isinstance(node, ast.Call) and re.search("(warn_once|fall_back)$", name_of(node))
    ]
    for first in (call.args[0] for call in calls):
        if isinstance(first, ast.Starred):
            pairs = (node.elts for node in nodes if isinstance(node, ast.Tuple) and len(node.elts) == 2)
            yield from (code.value for code, _ in pairs if isinstance(getattr(code, "value", None), str))
        elif ast.unparse(first) != "code":  # which only passes another call's on
            yield first.value if isinstance(first, ast.Constant) else ast.unparse(first)


def name_of(call):
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def test_the_list_of_codes_is_complete():
    used = {code for path in (ROOT / "cache_dit").rglob("*.py") for code in codes_in(path.read_text("utf-8"))}
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "notes.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(used)
