"""The requests of a command, checked against the signature of its pipeline before any weights are loaded."""

import argparse
import inspect
import math
from typing import Any

from cache_dit import checks
from cache_dit.cli import loading
from cache_dit.cli.errors import CommandError, explained
from cache_dit.tuning import requests

_SET_HERE = {
    "generator": "use --seed",
    "output_type": "the pictures are scored as floats",
    "return_dict": "the pictures are scored as floats",
}
_HAVE_FLAGS = {"prompt": "use --prompts", "num_inference_steps": "use --steps"}


def checked(args: argparse.Namespace) -> tuple[type, list[dict[str, Any]]]:
    """The pipeline's class, and the requests. The flags give what a line of --requests leaves out."""
    if args.prompts and args.requests:
        raise CommandError("give --prompts or --requests, not both")
    lines = args.requests or {f"prompt {i + 1}": {"prompt": text} for i, text in enumerate(args.prompts or ())}
    cls = loading.pipeline_class(args.model, set(dict(args.set)).union(*lines.values()))
    defaults, shared = requests.defaults_of(cls), _from_flags(cls, args)
    found = []
    for index, (where, line) in enumerate((lines or {"the call": {}}).items()):
        request = shared | _checked_values(cls, line, f"{where}:", _SET_HERE, ["seed"])
        for key, default in defaults.items():
            if key not in request and (key == "prompt" or default is inspect.Parameter.empty):
                how = "--prompts FILE, with one prompt a line" if key == "prompt" else f"--set {key}=VALUE"
                raise CommandError(f"{cls.__name__} needs " + (f"{key!r} in {where}" if args.requests else how))
        with explained("bad request"):
            seeded = requests.one_checked(cls, request, where, args.seed + index)
        if seeded.steps is None:
            raise CommandError(f"{cls.__name__} has no default number of steps; give --steps")
        found.append(request | {"num_inference_steps": seeded.steps, "seed": seeded.seed})
    return cls, found


def _from_flags(cls: type, args: argparse.Namespace) -> dict[str, object]:
    sizes = {key: getattr(args, key) for key in ("height", "width") if getattr(args, key)}
    for key in ("num_inference_steps", "generator", "output_type", *sizes, *(["prompt"] if args.prompts else [])):
        if key not in requests.defaults_of(cls):
            raise CommandError(f"{cls.__name__} takes no {key}")
    given = _checked_values(cls, dict(args.set), "--set", _SET_HERE | _HAVE_FLAGS, [])
    for key, size in sizes.items():
        if given.get(key, size) != size:
            raise CommandError(f"--set {key}={given[key]} contradicts --{key} {size}")
    if (listed := requests.listed_steps(given)) and args.steps not in (None, listed):
        raise CommandError(f"--steps is {args.steps}, but --set lists {listed} steps")
    return sizes | given | ({"num_inference_steps": args.steps} if args.steps else {})


def _checked_values(
    cls: type, given: dict[str, object], where: str, reserved: dict[str, str], others: list[str]
) -> dict[str, object]:
    """A table that has empty cells is exported with 28.0 for 28, so that counts as a whole number."""
    defaults = requests.defaults_of(cls)
    checks.known(f"argument of {cls.__name__}: {where}", given, [*defaults, *others], CommandError)
    for key, value in given.items():
        if key in reserved:
            raise CommandError(f"{where} {key} is not allowed; {reserved[key]}")
        is_no_number = isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value))
        if is_no_number and isinstance(defaults.get(key), int | float):
            raise CommandError(f"{where} {key} takes a value like its default, {defaults[key]}; got {value!r}")
        with explained(f"cannot open {where} {key}={value}"):
            requests.opened(key, value)
        if isinstance(value, float) and value.is_integer() and not isinstance(defaults.get(key), float):
            given = given | {key: int(value)}
    return given
