"""Describe a k-diffusion sampler as a `Solver`, by running it on unit vectors with a dummy for the model."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cache_dit import trees
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.models import conventions, internals

MOST_CALLS = 4  # of the model, for each of the sigmas
DETAIL = 0.25  # the size of what a model reads off its latents alone, against 1 for the whole image
LEAST_MEMORY = 0.1  # LCM has none, and an ancestral sampler over half
LEAST_GUIDANCE = 0.1  # the weight of the subtracted call against the other's, as at a scale of 1.1
_ADAPTIVE = "it is adaptive: its steps depend on what the model returns"
_REPEATS = "it repeats a call at one sigma, so it is adaptive or applies guidance; give guidance to `model` instead"
_SPARE = -1  # the probe's last element, which shows the sampler's added noise
_CHECK_SIZE = 100  # of the model's outputs in the run that checks the findings: enough to meet any clamp
_CHECK_SIDE = 5  # the most elements along each axis in that run


class Unsupported(Exception):
    """Why a sampler has to run uncached."""


class Findings(NamedTuple):
    """What the trial runs show. A step is one call of the model."""

    solver: Solver  # its *output* is k-diffusion's derivative, `(x - denoised) / sigma`
    sigmas: Array  # of each step, as the model is given them
    renews_noise: bool  # each latent is little but the last denoised one and fresh noise, as with LCM


class ModelCall(NamedTuple):
    """A sampler's call of its model."""

    x: torch.Tensor
    sigma: torch.Tensor
    others: trees.Arguments
    run: Callable[[], torch.Tensor]


class ModelProxy:
    """Passes for `model`, whose attributes samplers read, but sends its calls to `handler`."""

    def __init__(self, model: object, handler: Callable[[ModelCall], torch.Tensor], writable: bool) -> None:
        vars(self).update(_model=model, _handler=handler, _writable=writable)

    def __call__(self, *args: object, **kwargs: object) -> torch.Tensor:
        given: trees.Arguments = {**dict(enumerate(args)), **kwargs}
        named = (name for name in kwargs if len(args) < 2 and conventions.matches("time", name))
        sigma = given.pop(next(named, [*given, None, None][1]), None)
        x = given.pop(next(iter(given), None), None)
        return self._handler(ModelCall(x, sigma, given, lambda: self._model(*args, **kwargs)))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_model"], name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._model)

    def __setattr__(self, name: str, value: object) -> None:
        if self._writable:
            setattr(self._model, name, value)
        else:
            vars(self)[name] = value


class _OnesForRandom(internals.TorchDispatchMode):
    """In this thread, every random tensor is ones, and no generator advances."""

    def __torch_dispatch__(
        self, func: internals.OpOverload, types: object, args: Sequence = (), kwargs: Mapping | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if internals.is_mutable(func):
            return args[0].fill_(1)
        meta = {name: value for name, value in {"device": "meta", "generator": None}.items() if name in kwargs}
        shaped = func(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args), **kwargs | meta)
        return torch.ones_like(shaped, device="cpu")


def describe(
    sampler: Callable[..., torch.Tensor], call: inspect.BoundArguments, flow_matching: bool | None
) -> Findings:
    """What this call of `sampler` will do. Unless `flow_matching` says, sigmas up to 1 are taken for a flow model's."""
    real, grid = map(torch.as_tensor, list(call.arguments.values())[1:3])
    row = (*[1] * (real.ndim - 1), MOST_CALLS * len(grid) + 2)
    units = torch.eye(row[-1], dtype=torch.promote_types(real.dtype, torch.float32), device="cpu").view(-1, *row)
    is_flow = bool((grid <= 1.001).all()) if flow_matching is None else flow_matching
    sigmas, by_image = _run(sampler, call, row, lambda x, sigma, step: units[step])
    steps, stochastic = len(sigmas), bool(by_image[:, _SPARE].any())
    if not steps:
        raise Unsupported("it does not call the model that it is given")

    def from_value(x: torch.Tensor, sigma: float, step: int) -> torch.Tensor:
        on_value, on_x = _denoiser(sigma, is_flow, stochastic)
        return on_value * units[step] + on_x * x

    again, by_value = _run(sampler, call, row, from_value)
    if not np.array_equal(sigmas, again):
        raise Unsupported(_ADAPTIVE)
    responses = [table[:, :steps] - table[:, _SPARE, None] for table in (by_image, by_value)]
    _check_sums(sampler, call, real.shape, responses[0], by_image[:, _SPARE, None])
    twins = np.flatnonzero((np.diff(sigmas) == 0) | ~np.diff(by_image[:-1], axis=0).any(1))
    if len(twins) and _guides(twins, _run(sampler, call, row, lambda x, sigma, step: x - sigma * units[step])[1]):
        raise Unsupported("it subtracts one call from another, as guidance does; give guidance to `model` instead")

    ends = np.append(sigmas, float(grid[-1]))
    scale = np.ones(steps + 1) if is_flow else 1 + ends
    if not (sigmas > 0).all():
        raise Unsupported("it calls the model with no noise")
    on_value, on_x = np.array([_denoiser(sigma, is_flow, stochastic) for sigma in sigmas]).T
    c_out, c_skip = -sigmas / on_value, (1 - on_x) / on_value
    response = responses[1] / scale[:, None]
    solver = Solver(np.clip(ends / scale, 0, 1), c_out, c_skip, response, stochastic, image=(-sigmas, np.ones(steps)))
    return Findings(solver.checked(), sigmas, stochastic and _memory(responses[0]) < LEAST_MEMORY)


def _memory(response: Array) -> float:
    """The share of a latent's image that comes from outputs before the last one: its upper quartile over the steps."""
    weights = abs(response[2:-1])
    return float(np.quantile(np.tril(weights).sum(1) / (weights.sum(1) + 1e-12), 0.75)) if len(weights) else 1.0


def _denoiser(sigma: float, is_flow: bool, stochastic: bool) -> tuple[float, float]:
    """The denoised latents' factors on the value that we forecast, and on `x`.

    The value is the flow velocity. Under fresh noise it is the image, but for its detail, which follows `x`.
    """
    signal = 1 - sigma if is_flow else 1
    if not stochastic:
        return -sigma / (signal + sigma), 1 / (signal + sigma)
    on_x = signal * DETAIL**2 / ((signal * DETAIL) ** 2 + sigma**2)
    return 1 - signal * on_x, on_x


def _check_sums(
    sampler: Callable[..., torch.Tensor], call: inspect.BoundArguments, real: torch.Size, response: Array, noise: Array
) -> None:
    """With large outputs that differ along every axis, the latents show a clamp, and also a roll or a flip."""
    shape = [min(size, _CHECK_SIDE) for size in real]
    pattern = _CHECK_SIZE * torch.linspace(0.5, 1, math.prod(shape), device="cpu")
    sigmas, latents = _run(sampler, call, shape, lambda x, sigma, step: math.cos(step) * pattern.view(shape))
    if len(sigmas) != response.shape[1]:
        raise Unsupported(_ADAPTIVE)
    expected = np.outer(response @ np.cos(np.arange(len(sigmas))), pattern) + noise
    if not np.allclose(latents, expected, rtol=1e-4, atol=1e-4 * (_CHECK_SIZE + abs(noise).max())):
        raise Unsupported("its latents are no weighted sums of the model's outputs, element by element")


def _guides(twins: Array, by_slope: Array) -> bool:
    """Whether the calls `twins` and those after them, which share a sigma or a latent, often pull against each other.

    Heun's method averages such calls. Guidance amplifies their difference, which no forecast of either knows.
    """
    later = np.minimum(twins + 2 * MOST_CALLS, len(by_slope) - 1)  # by then a multistep sampler is done with both
    one, other = (by_slope[later, calls] - by_slope[later, _SPARE] for calls in (twins, twins + 1))
    opposed = -one * other > LEAST_GUIDANCE * np.maximum(one**2, other**2) + 1e-8
    return bool(opposed.mean() >= 1 / 3)


def _run(
    sampler: Callable[..., torch.Tensor],
    call: inspect.BoundArguments,
    shape: Sequence[int],
    denoise: Callable[[torch.Tensor, float, int], torch.Tensor],
) -> tuple[Array, Array]:
    """The sigma of each call of the model, and a row for the latent of each call and for the result."""
    (model_name, model), (x_name, real), (sigmas_name, grid), *options = call.arguments.items()
    given = [part for _, value in options for part in _with_items(value)]
    sigmas: list[float] = []
    latents: list[torch.Tensor] = []

    def dummy(asked: ModelCall) -> torch.Tensor:
        step, x = len(sigmas), asked.x
        if step == MOST_CALLS * len(grid):
            raise Unsupported(f"it is adaptive, or calls the model over {MOST_CALLS} times a step")
        if not all(any(value is own for own in given) for value in asked.others.values()):
            raise Unsupported("it gives the model arguments of its own, as CFG++ does to read the unconditional output")
        level = float(torch.as_tensor(asked.sigma).flatten()[0])
        repeats = sum(level == before and x.equal(latent) for before, latent in zip(sigmas, latents, strict=True))
        if repeats and repeats >= (torch.as_tensor(grid) == level).sum():  # a step of no width repeats its call too
            raise Unsupported(_REPEATS)  # something else must differ, even if it is hidden in the model
        sigmas.append(level)
        latents.append(x.clone())
        return denoise(x, level, step).to(x, copy=True)

    dtype = torch.promote_types(real.dtype, torch.float32)  # no wider: UniPC multiplies by float32 matrices
    x = torch.zeros(shape, dtype=dtype, device="cpu")
    quiet = {"callback": None, "disable": True, "noise_sampler": lambda *_: torch.ones_like(x)}
    arguments = {name: _quieted(value, call.signature.parameters[name], quiet) for name, value in options}
    arguments |= {name: value for name, value in quiet.items() if name in call.signature.parameters}
    arguments |= {model_name: ModelProxy(model, dummy, writable=False), x_name: x}
    arguments[sigmas_name] = grid.cpu().clone() if torch.is_tensor(grid) else copy.copy(grid)
    probe = inspect.BoundArguments(call.signature, arguments)
    probe.apply_defaults()
    given += probe.arguments.values()
    with _OnesForRandom():
        result = sampler(*probe.args, **probe.kwargs)
    return np.array(sigmas), torch.stack([*latents, result]).reshape(len(latents) + 1, -1).double().numpy()


def _with_items(value: object) -> list[object]:
    """`value`, and what it holds if it is `extra_args`, `*args` or `**kwargs`."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return [value, *items, *(part for item in items if isinstance(item, dict) for part in item.values())]


def _quieted(value: object, parameter: inspect.Parameter, quiet: Mapping[str, object]) -> object:
    """An argument for the trial run. `*args` and `**kwargs` lose their callbacks."""
    if parameter.kind is parameter.VAR_POSITIONAL and isinstance(value, tuple):
        return tuple(None if callable(item) else _own(item) for item in value)
    if parameter.kind is parameter.VAR_KEYWORD and isinstance(value, dict):
        return {name: quiet.get(name, _own(item)) for name, item in value.items()}
    return _own(value)


def _own(value: object) -> object:
    """A sampler may write in its `extra_args`."""
    return dict(value) if type(value) is dict else value
