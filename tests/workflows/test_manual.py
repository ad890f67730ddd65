"""The manual's table of what works with what names tests that exist, and leaves none of the cases out."""

import ast
import re
from pathlib import Path

from tests.workflows.scenes import NO_BLOCK_CACHE, SCENES

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "workflows.md").read_text(encoding="utf-8")
ROWS = [line.split("|")[1:-1] for line in PAGE.splitlines() if re.match(r"\|[^|]+\| (yes|uncached|refused)", line)]


def names(rows):
    return {name for row in rows for name in re.findall(r"`(\w+)`", row[-1])}


def test_each_row_has_tests_and_each_case_a_row():
    nodes = [node for file in HERE.glob("test_*.py") for node in ast.parse(file.read_text(encoding="utf-8")).body]
    values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    cases = {*SCENES, *(key.value for table in ("LOSSLESS", "CHANGING") for key in values[table].keys)}
    assert all(names([row]) for row in ROWS)
    assert cases <= names(ROWS) <= cases | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def test_the_table_says_where_a_block_cache_runs_uncached():
    assert names(row for row in ROWS if row[2].strip() == "uncached") & SCENES.keys() == NO_BLOCK_CACHE
