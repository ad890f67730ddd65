"""Standard loggers under `cache_dit`. They are quiet below warnings, and only rank 0 logs."""

import logging
import os
import sys
from collections.abc import Callable

import torch

_PACKAGE = "cache_dit"

Warn = Callable[[str, str], None]  # a `Notes.warn_once`


def _on_first_rank(record: logging.LogRecord) -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"  # torchrun sets it before any process group exists


class _Stderr(logging.StreamHandler):
    """Prints until the application sets up logging. From then on its handlers get our records, and print them once."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger(_PACKAGE).handlers + logging.getLogger().handlers == [self] and _on_first_rank(record):
            self.stream = sys.stderr  # notebooks and progress bars replace it
            super().emit(record)


def _configure(package: logging.Logger) -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter(f"{_PACKAGE}: %(message)s"))
    package.addHandler(handler)
    package.addFilter(_on_first_rank)
    level = os.environ.get("CACHE_DIT_LOG_LEVEL", "").strip()
    if not level:
        return
    try:
        package.setLevel(int(level) if level.isdecimal() else level.upper())
    except ValueError:
        package.warning("Ignoring CACHE_DIT_LOG_LEVEL=%r; choose debug, info, warning, error or critical.", level)


def init_logger(name: str) -> logging.Logger:
    """The logger called `name`, placed under the package's own if it is not there already."""
    package = logging.getLogger(_PACKAGE)
    if not package.filters:
        _configure(package)
    logger = logging.getLogger(name) if name.partition(".")[0] == _PACKAGE else package.getChild(name)
    logger.addFilter(_on_first_rank)  # a parent's filters never see its children's records
    return logger


def show(report: object) -> None:
    """Log, at info level, a report that the user asked for. It appears unless they have set the package's level.

    A prompt or a notebook echoes the report by itself, so there it is as quiet as any other info message.
    """
    logger = init_logger("report")
    quiet = logging.getLogger(_PACKAGE).level or hasattr(sys, "ps1")
    logger.setLevel(logging.NOTSET if quiet else logging.INFO)
    logger.info("%s", report)


class Notes:
    """Logs each distinct warning once, however many calls would repeat it.

    A run keeps notes of its own for its statistics, and passes them to the `parent` that outlives it.
    """

    def __init__(self, parent: "Notes | None" = None) -> None:
        self.parent = parent
        self.codes: dict[str, str] = {}  # by text, in the order in which they were given

    def warn_once(self, code: str, text: str) -> None:
        """`code` is a literal that the manual lists, and that programs may rely on. The `text` is for people."""
        if text in self.codes:
            return
        self.codes[text] = code
        if self.parent:
            self.parent.warn_once(code, text)
        else:
            init_logger(_PACKAGE).warning("%s", text, extra={"reason": code})
