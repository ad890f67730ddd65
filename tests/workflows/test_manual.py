"""The manual's table of what works with what names tests that exist, and leaves none of the cases out."""

import re
from pathlib import Path

from tests.workflows import test_changes, test_compile, test_memory, test_pipelines, test_servers
from tests.workflows.scenes import SCENES

PAGE = (Path(__file__).parents[2] / "docs" / "workflows.md").read_text(encoding="utf-8")
ROWS = [line.split("|")[1:-1] for line in PAGE.splitlines() if re.match(r"\|[^|]+\| (yes|exact|refused)", line)]


def names(rows):
    return {name for row in rows for name in re.findall(r"`(\w+)`", row[-1])}


def test_each_row_has_tests_and_each_case_a_row():
    cases = {*SCENES, *test_memory.LOSSLESS, *test_memory.CHANGING}
    modules = (test_changes, test_compile, test_memory, test_pipelines, test_servers)
    assert all(names([row]) for row in ROWS)
    assert cases <= names(ROWS) <= cases.union(*map(vars, modules))


def test_the_table_says_where_a_block_cache_runs_exactly():
    assert names(row for row in ROWS if row[2].strip() == "exact") & SCENES.keys() == test_pipelines.NO_BLOCK_CACHE
