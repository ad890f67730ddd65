"""tests/test_release.py runs the whole demo, from an installed wheel."""

import runpy
import sys
from pathlib import Path

import pytest

import cache_dit
from cache_dit.cli import demo


def test_the_package_runs_as_a_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cache_dit", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("cache_dit", run_name="__main__")
    assert capsys.readouterr().out == f"cache-dit {cache_dit.__version__}\n"


def test_without_its_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[demo]'" in cli("demo").refusal


def test_a_picture_that_cannot_be_written_leaves_the_figures(cli, monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 2)
    Path("cache_dit_demo.png").mkdir()
    done = cli("demo")
    assert done.status == 2
    assert "work saved" in done.out
    assert "cannot write cache_dit_demo.png" in done.err
