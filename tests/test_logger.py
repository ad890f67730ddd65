"""What reaches the user, and from which rank."""

import copy
import io
import logging
import pickle
import sys

import pytest
import torch

from cache_dit.logger import Notes, init_logger, show


@pytest.fixture
def start(monkeypatch):
    """Call it to get a logger as a new process would, with no logging set up and this environment."""
    package = logging.getLogger("cache_dit")
    level = package.level

    def start(**environment):
        monkeypatch.setattr(logging.getLogger(), "handlers", [])
        monkeypatch.setattr(package, "handlers", [])
        monkeypatch.setattr(package, "filters", [])
        package.setLevel(logging.NOTSET)
        for name, value in ({"CACHE_DIT_LOG_LEVEL": "", "RANK": "0"} | environment).items():
            monkeypatch.setenv(name, value)
        return init_logger("cache_dit.example")

    yield start
    package.setLevel(level)


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("cache_dit", "cache_dit"),
        ("cache_dit.run", "cache_dit.run"),
        ("__main__", "cache_dit.__main__"),
        ("cache_dit_extras", "cache_dit.cache_dit_extras"),
    ],
)
def test_loggers_are_standard_and_under_the_package(name, full):
    assert init_logger(name) is logging.getLogger(full)


@pytest.mark.parametrize(
    ("level", "shown"),
    [
        ("", "warning"),
        ("INFO", "info warning"),
        (" debug ", "debug info warning"),
        ("20", "info warning"),
        ("error", ""),
    ],
)
def test_the_level(start, capsys, level, shown):
    logger = start(CACHE_DIT_LOG_LEVEL=level)
    for method in ("debug", "info", "warning"):
        getattr(logger, method)(method)
    assert capsys.readouterr() == ("", "".join(f"cache_dit: {word}\n" for word in shown.split()))


def test_an_unknown_level_is_named(start, capsys):
    start(CACHE_DIT_LOG_LEVEL="loud")
    assert "CACHE_DIT_LOG_LEVEL='loud'" in capsys.readouterr().err


@pytest.mark.parametrize("owner", [None, "cache_dit"])
def test_an_applications_handler_takes_over(start, capsys, owner):
    logger, stream = start(), io.StringIO()
    logging.getLogger(owner).addHandler(logging.StreamHandler(stream))
    logger.warning("once")
    assert (stream.getvalue(), capsys.readouterr().err) == ("once\n", "")


def test_other_ranks_are_silent(start, capsys):
    logger, stream = start(RANK="1"), io.StringIO()
    logger.getChild("plain").warning("to stderr")
    logging.getLogger().addHandler(logging.StreamHandler(stream))
    logger.warning("from a child")
    Notes().warn_once("code", "from the package")
    assert stream.getvalue() == capsys.readouterr().err == ""


def test_the_process_group_outranks_the_environment(start, capsys):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    logger = start(RANK="0")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        logger.warning("on rank 1")
    finally:
        torch.distributed.destroy_process_group()
    logger.warning("on rank 0")
    assert capsys.readouterr().err == "cache_dit: on rank 0\n"


def test_notes_are_said_once_by_each_owner_and_survive_copying(caplog):
    notes = Notes()
    notes.warn_once("code", "100% exact")
    for owner in (pickle.loads(pickle.dumps(notes)), copy.deepcopy(notes), notes):
        owner.warn_once("code", "100% exact")
        owner.warn_once("code", "new")
    Notes().warn_once("code", "100% exact")
    assert caplog.messages == ["100% exact", "new", "new", "new", "100% exact"]
    assert {record.levelname for record in caplog.records} == {"WARNING"}


@pytest.mark.parametrize(
    ("level", "interactive", "shown"),
    [("", False, True), ("warning", False, False), ("", True, False), ("info", True, True)],
)
def test_a_report_that_was_asked_for_is_shown_once(start, capsys, monkeypatch, level, interactive, shown):
    start(CACHE_DIT_LOG_LEVEL=level)
    if interactive:
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    show("the report")
    assert capsys.readouterr() == ("", "cache_dit: the report\n" * shown)
