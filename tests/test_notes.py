"""The manual lists every code that a note can have, and no other."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def codes_in(source):
    """The first arguments of `warn_once` and `fall_back`. One that is starred is a pair that the module returns."""
    tree = ast.parse(source)
    for first in (call.args[0] for call in within(tree, ast.Call) if gives_a_note(call)):
        if isinstance(first, ast.Starred):
            pairs = (pair for statement in within(tree, ast.Return) for pair in within(statement, ast.Tuple))
            yield from (pair.elts[0].value for pair in pairs if isinstance(pair.elts[0], ast.Constant))
        elif ast.unparse(first) != "code":  # which only passes another call's on
            yield first.value if isinstance(first, ast.Constant) else ast.unparse(first)


def within(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def gives_a_note(call):
    """A helper that is handed `warn_once` gives its note through that."""
    return ast.unparse(call.func).endswith(("warn_once", "fall_back")) and ast.unparse(call.args[-1]) != "warn_once"


def test_the_list_of_codes_is_complete():
    used = {code for path in (ROOT / "cache_dit").rglob("*.py") for code in codes_in(path.read_text("utf-8"))}
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "notes.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(used)
