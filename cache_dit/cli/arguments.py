"""The command line's flags, and what can be checked of them without a model."""

import argparse
import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from cache_dit import __version__, files
from cache_dit.cli.errors import CommandError
from cache_dit.logger import init_logger
from cache_dit.models import conventions
from cache_dit.tuning.requests import takes_files

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NOT_A_REQUEST = 'is not one JSON object, such as {"prompt": "a red boot", "seed": 0}'


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="cache-dit", description="See what caching does to a diffusers pipeline.")
    parser.add_argument("--version", action="version", version=f"cache-dit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> Callable[..., object]:
        return commands.add_parser(name, help=text, description=text).add_argument

    command("demo", "Run a tiny FLUX uncached and cached. Needs no network and no GPU.")

    add = command("compare", "Measure speed and fidelity on your model and prompts, and write a report.")
    _add_model_and_requests(add)
    add("--speedup", metavar="X", type=_number(float, 1), nargs="+", help="default: 2 3 4")
    add("--config", metavar="FILE", type=Path, nargs="+", action="extend", default=[],
        help="a settings file or a saved plan, each shown beside the dial at the same cost")  # fmt: skip
    add("--compile", action="store_true", help="compile the transformer's blocks, for every setting")
    add("--out", metavar="DIR", type=Path, default="cache_dit_report", help="default: %(default)s")
    add("--calibrate", action="store_true", help="also fit a plan for each speed-up, and save it in DIR")
    add("--min-psnr", metavar="DB", type=_number(float, 0), help="name the fastest setting that always holds it")
    add("--check", action="store_true", help="exit with 1 if a setting that you named misses --min-psnr, or fails")
    add("--lpips", action="store_true", help="also score LPIPS; needs the lpips extra, and downloads AlexNet")

    add = command("tune", "Find the fastest settings that hold a floor on your model and prompts, and save them.")
    _add_model_and_requests(add)
    add("--min-psnr", metavar="DB", type=_number(float, 0), help="the floor, against the uncached result")
    add("--max-lpips", metavar="X", type=_number(float, 0), help="a floor in LPIPS; needs the lpips extra")
    add("--out", metavar="FILE", type=Path, default="cache_dit_settings.yaml", help="default: %(default)s")
    add("--max-seconds", metavar="N", type=_number(float, 0), help="then save the best so far")
    add("--calibrate", action="store_true", help="also learn a plan, and save it beside FILE")
    searched = "; default: searched"
    add("--speedup", metavar="X", type=_number(float, 1), help="fix it, where 1 skips nothing" + searched)
    add("--compile", action=argparse.BooleanOptionalAction, help="fix compilation" + searched)
    named, off = {"metavar": "NAME", "type": _name_or_off}, ", or none" + searched
    add("--quantize", dest="quantize_config", **named, help="a type, such as float8_per_row" + off)
    add("--attention", dest="attention_backend", **named, help="an attention backend" + off)

    add = command("doctor", "Describe this install and, without loading its weights, a model.")
    add("model", metavar="MODEL", nargs="?", help="the hub name or folder of a pipeline or a transformer")
    return parser.parse_args(argv)


def _add_model_and_requests(add: Callable[..., object]) -> None:
    add("model", metavar="MODEL", help="a pipeline's hub name or folder")
    add("--prompts", metavar="FILE", type=_prompts, help="UTF-8 text, one prompt a line")
    add("--requests", metavar="FILE", type=_requests, help="JSON Lines, with the arguments of one call a line")
    for flag in ("--steps", "--height", "--width"):
        add(flag, metavar="N", type=_number(int, 1), help="default: the pipeline's own")
    add("--set", metavar="KEY=VALUE", type=_setting, nargs="+", action="extend", default=[],
        help="any other argument of the pipeline's call")  # fmt: skip
    add("--seed", metavar="N", type=_number(int, 0), default=0, help="the first prompt's seed; default: 0")
    add("--lora", metavar="LORA[=SCALE]", type=_lora, nargs="+", action="extend", default=[],
        help="a .safetensors file, a folder or a hub name, loaded for every setting")  # fmt: skip
    add("--device", help="default: the accelerator if there is one, or else cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU, or else 16 bits")
    add("--cpu-offload", action="store_true", help="keep only the running model on the accelerator")


def _number(kind: type, least: int) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"must be a {noun}, {least} or more; got {text!r}")
        return value

    return convert


def _name_or_off(text: str) -> str | bool:
    return False if text.lower() in ("none", "false", "off") else text


def _lines(path: str, item: str) -> dict[int, str]:
    """The lines of a file of prompts or requests that are not blank, by their number."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read the {item} file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CommandError(f"the {item} file {path} is not UTF-8 text; save it as UTF-8") from None
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):  # UTF-16 without a byte-order mark often decodes, to these
        raise CommandError(f"the {item} file {path} holds control characters, as UTF-16 does; save it as UTF-8")
    if lines := {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}:
        return lines
    raise CommandError(f"the {item} file {path} is empty; write one {item} a line")


def _prompts(path: str) -> list[str]:
    if Path(path).suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):  # some models do take JSON for a prompt
        init_logger(__name__).warning("Each whole line of %s is taken for a prompt; --requests reads JSON Lines.", path)
    return list(_lines(path, "prompt").values())


def _requests(path: str) -> dict[str, dict[str, Any]]:
    """Each request by where it stands. The files that it names are relative to this one, and null is left out."""
    found = {}
    for number, line in _lines(path, "request").items():
        where = f"line {number} of {path}"
        try:
            request = json.loads(line, object_pairs_hook=files.without_repeats)
        except (ValueError, RecursionError) as error:
            raise CommandError(f"{where} {_NOT_A_REQUEST}: {getattr(error, 'msg', error)}") from None
        if not isinstance(request, dict):
            raise CommandError(f"{where} {_NOT_A_REQUEST}")
        folder, request = Path(path).parent, {key: value for key, value in request.items() if value is not None}
        found[where] = {key: _in(folder, value) if takes_files(key) else value for key, value in request.items()}
    return found


def _in(folder: Path, value: object) -> object:
    if isinstance(value, list):
        return [_in(folder, item) for item in value]
    return folder / Path(value).expanduser() if isinstance(value, str) and "://" not in value else value


def _lora(text: str) -> tuple[str, float]:
    source, equals, scale = text.rpartition("=")
    if not equals or Path(text).exists():
        return text, 1.0
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", scale):
        raise argparse.ArgumentTypeError(f"the scale must be a number, as in style.safetensors=0.8; got {text!r}")
    return source, float(scale)


def _setting(text: str) -> tuple[str, object]:
    """A value is a Python literal where it reads as one, and otherwise text. A prompt is always text."""
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, such as guidance_scale=3.5; got {text!r}")
    if conventions.matches("prompt_text", key):
        return key, value
    try:
        return key, _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
    except (SyntaxError, TypeError, ValueError):
        return key, value
