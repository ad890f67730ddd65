"""A request: the keywords of one call of a pipeline, and its seed."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from diffusers.utils import load_image, load_video

from cache_dit import checks, trees

SCHEDULES = ("sigmas", "timesteps")  # either one overrides num_inference_steps
LARGEST_SEED = 2**64 - 1  # that torch takes
_LOADERS = {"image": load_image, "images": load_image, "video": load_video}


@dataclass(frozen=True)
class SeededRequest:
    arguments: dict[str, Any]
    seed: int
    steps: int | None = None  # as asked for, or the pipeline's default; img2img runs only some of them

    def opened(self) -> "SeededRequest":
        """A copy for one call, which a pipeline may write into, with the files that it names loaded."""
        copied = trees.map_tensors(lambda _, tensor: tensor.clone(), self.arguments)
        return replace(self, arguments={key: opened(key, value) for key, value in copied.items()})

    def with_steps(self, steps: int) -> "SeededRequest":
        """The same call in `steps` steps. A listed schedule is thinned evenly."""
        listed = {key: levels for key in SCHEDULES if (levels := self.arguments.get(key))}
        thinned = {key: [levels[i * len(levels) // steps] for i in range(steps)] for key, levels in listed.items()}
        return SeededRequest(self.arguments | thinned | {"num_inference_steps": steps}, self.seed, steps)


def checked(cls: type, requests: Iterable[Mapping[str, Any]]) -> list[SeededRequest]:
    """Refuse what can be told from the signature of a pipeline's class."""
    if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
        raise TypeError(f"requests must be a list of dicts, such as [{{'prompt': 'a boot'}}]; got {requests!r:.80}")
    found = [one_checked(cls, request, f"requests[{index}]", index) for index, request in enumerate(requests)]
    if not found:
        raise ValueError("requests must hold at least one request; got an empty list")
    return found


def one_checked(cls: type, request: Mapping[str, Any], name: str, default_seed: int) -> SeededRequest:
    if not isinstance(request, Mapping):
        raise TypeError(f"{name} must be a dict of the pipeline's keywords; got {request!r:.80}")
    arguments, defaults = dict(request), defaults_of(cls)
    if (seed := arguments.pop("seed", None)) is None:
        seed = default_seed
    checks.number(f"the seed of {name}", seed, 0, whole=True)
    if seed > LARGEST_SEED:
        raise ValueError(f"the seed of {name} must be under 2**64; got {seed}")
    if arguments.pop("generator", None) is not None:
        raise ValueError(f"{name} has a generator, which would give other noise at each run; give it a seed instead")
    if "generator" in defaults:  # no mere wrapper. Many pipelines take **kwargs, and would ignore a misspelt name
        checks.known(f"keyword in {name}:", arguments, [*defaults, "seed"], ValueError)
    steps = listed_steps(arguments) or arguments.get("num_inference_steps", defaults.get("num_inference_steps"))
    if steps is not None:
        checks.number(f"num_inference_steps of {name}", steps, 1, whole=True)
    return SeededRequest(arguments, int(seed), steps)


def listed_steps(arguments: Mapping[str, Any]) -> int | None:
    return next((len(arguments[key]) for key in SCHEDULES if isinstance(arguments.get(key), list | tuple)), None)


def defaults_of(cls: type) -> dict[str, Any]:
    """The keywords that a pipeline's call names, with their defaults."""
    _, *parameters = inspect.signature(cls.__call__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def takes_files(key: str) -> bool:
    """Whether text given for this keyword, such as `image`, `mask_image` or `video`, names a file."""
    return key.rpartition("_")[2] in _LOADERS


def opened(key: str, value: object) -> object:
    if takes_files(key) and isinstance(value, list):
        return [opened(key, item) for item in value]
    if takes_files(key) and isinstance(value, str | os.PathLike):
        return _LOADERS[key.rpartition("_")[2]](os.fspath(value))
    return value
