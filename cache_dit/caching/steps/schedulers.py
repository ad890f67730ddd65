"""Describe one of diffusers' schedulers as a `Solver`, by running a private copy of it on unit vectors."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cache_dit import hooks, trees
from cache_dit.caching.steps.solver import Array, Solver, unknown
from cache_dit.logger import init_logger
from cache_dit.models import internals
from cache_dit.models.protocols import Scheduler

_AMPLITUDE = 2.0**20  # of the probe: it drowns the noise that a stochastic sampler adds
_LINEAR = {"clip_sample": False, "thresholding": False, "variance_type": "fixed_small"}
OPTIONS = ("eta", "s_churn", "s_tmin", "s_tmax", "s_noise", "order")  # arguments of `step` that change its rule
IMAGE = "pred_original_sample"  # an argument of `step`, with which the predicted image takes the output's place


@dataclass(frozen=True)
class _Loop:
    """Equal for two loops that behave alike, so that each is probed once."""

    kind: type
    settings: str
    timesteps: tuple[float, ...]
    signal: tuple[float, ...]
    noise: tuple[float, ...]
    options: tuple[tuple[str, float], ...]
    clips: bool
    start: int
    given_image: bool
    clone: Callable[[], Any] = field(compare=False)  # a weak reference, as a key outlives the call


def describe(scheduler: Scheduler, start: int, steps: int, arguments: trees.Arguments | None = None) -> Solver:
    """For `steps` calls of `scheduler.step`, from `timesteps[start]` on; `arguments` are those of the first."""
    arguments = arguments or {}
    options = tuple((name, float(value)) for name in OPTIONS if (value := arguments.get(name)) is not None)
    try:
        with torch.device("cpu"):  # the program may have another default
            clone = _copy_on_cpu(scheduler)
            clone.timesteps = torch.as_tensor(clone.timesteps)
            signal, noise = (tuple(scale[start : start + steps + 1].tolist()) for scale in _scales(clone))
            timesteps = tuple(clone.timesteps[start : start + steps].tolist())
            settings = repr([item for item in sorted(clone.config.items()) if not item[0].startswith("_")])
            clips = bool(scheduler.config.get("clip_sample") or scheduler.config.get("thresholding"))
            facts = settings, timesteps, signal, noise, options, clips, start, arguments.get(IMAGE) is not None
            return _describe(_Loop(type(clone), *facts, weakref.ref(clone)))
    except Exception:  # schedulers have no common interface, so an unknown one can fail in any way
        init_logger(__name__).debug("%s is of no known family", type(scheduler).__name__, exc_info=True)
        return unknown(steps)


def _copy_on_cpu(scheduler: Scheduler) -> Any:
    """A copy on the CPU that can be stepped freely. Of a user's subclass, it runs only what diffusers wrote."""
    kind = next((cls for cls in type(scheduler).__mro__ if _is_from_diffusers(cls)), hooks.original_class(scheduler))
    clone: Any = object.__new__(kind)
    for name, value in vars(scheduler).items():
        if name != "step":
            vars(clone)[name] = (
                value.cpu() if torch.is_tensor(value) else copy.copy(value) if type(value) is list else value
            )
    config = scheduler.config
    internals.set_config(clone, type(config)({**config, **{k: v for k, v in _LINEAR.items() if k in config}}))
    return clone


def _is_from_diffusers(cls: type) -> bool:
    return getattr(vars(cls).get("step"), "__module__", "").startswith("diffusers.")


def _is_flow(scheduler: Scheduler) -> bool:
    config = scheduler.config
    diffuses = hasattr(scheduler, "alphas_cumprod") or "sigma_data" in config
    return not diffuses or config.get("use_flow_sigmas") or config.get("prediction_type") == "flow_prediction"


def _scales(scheduler: Any) -> tuple[Array, Array]:
    """Signal and noise at each of the scheduler's timesteps, and after the last."""
    if not hasattr(scheduler, "sigmas"):
        kept = np.append(scheduler.alphas_cumprod[scheduler.timesteps.long()].double().numpy(), 1)
        return np.sqrt(kept), np.sqrt(1 - kept)
    sigmas = torch.as_tensor(scheduler.sigmas).double().numpy()
    sigmas = np.append(1 - sigmas if scheduler.config.get("invert_sigmas") else sigmas, 0)
    if hasattr(scheduler, "sigmas_interpol"):  # these list each step's level twice, but evaluate halfway between
        table = scheduler.alphas_cumprod.double().numpy()
        logs = np.interp(scheduler.timesteps.numpy(), np.arange(len(table)), np.log(1 / table - 1) / 2)
        sigmas = np.append(np.exp(logs), 0)
    if _is_flow(scheduler):
        return 1 - sigmas, sigmas
    if internals.converts_sigmas(scheduler) and "sigma_data" not in scheduler.config:
        return 1 / np.hypot(1, sigmas), sigmas / np.hypot(1, sigmas)
    return np.ones_like(sigmas), sigmas


def _x0_factors(scheduler: Scheduler, signal: Array, noise: Array) -> tuple[Array, Array]:
    """The predicted image's factors on the output and on the sample."""
    if hasattr(scheduler, "precondition_outputs"):
        return scheduler.precondition_outputs(0, 1, noise), scheduler.precondition_outputs(1, 0, noise)
    norm = np.hypot(signal, noise)
    kind = "flow_prediction" if _is_flow(scheduler) else scheduler.config["prediction_type"]
    return {
        "flow_prediction": (-noise, np.ones_like(noise)),
        "epsilon": (-noise / signal, 1 / signal),
        "v_prediction": (-noise / norm, signal / norm**2),
        "sample": (np.ones_like(noise), np.zeros_like(noise)),
    }[kind]


@functools.lru_cache(maxsize=32)  # a server's mix of step counts and sizes
@np.errstate(all="ignore")
def _describe(loop: _Loop) -> Solver:
    clone, steps = loop.clone(), len(loop.timesteps)
    signal, noise = np.array(loop.signal), np.array(loop.noise)
    scale = signal + noise
    sigmas = noise / scale
    if len(sigmas) != steps + 1 or not ((sigmas >= 0) & (sigmas <= 1)).all():
        raise ValueError("its sigmas are not noise levels")
    on_output, on_sample = _x0_factors(clone, signal[:-1], noise[:-1])
    c_out, c_skip = np.ones(steps), np.zeros(steps)
    if loop.given_image:
        on_output, on_sample = np.ones(steps), np.zeros(steps)
    if not _is_flow(clone):
        c_out, c_skip = -on_output / sigmas[:-1], (1 / scale[:-1] - on_sample) / sigmas[:-1]

    def solver(c_out: Array, c_skip: Array, response: Array, **flags: bool) -> Solver:
        image = on_output, on_sample
        return Solver(sigmas, c_out, c_skip, response, image=image, start=loop.start, **flags).checked()

    if not _is_from_diffusers(type(clone)):  # it might draw from the global generator; take it for Euler's method
        return solver(c_out, c_skip, np.tri(steps + 1, steps, -1) * np.diff(sigmas))
    if hasattr(clone, "noise_sampler") or "timestep_back" in inspect.signature(clone.step).parameters:
        return solver(on_output, on_sample, unknown(steps).response, stochastic=True)
    response, stochastic = _probe(_copy_on_cpu(clone), loop, c_out, c_skip)
    if _is_flow(clone) and response[1, 0] * (sigmas[1] - sigmas[0]) < 0:  # its velocity points from noise to image
        c_out, on_output, response = -c_out, -on_output, -response
    if stochastic:
        c_out, c_skip = on_output, on_sample
        response, _ = _probe(_copy_on_cpu(clone), loop, c_out, c_skip)
    return solver(c_out, c_skip, response / scale[:, None], stochastic=stochastic, clips=loop.clips)


class _NoGlobalRandom(torch.overrides.TorchFunctionMode):
    """Some schedulers ignore `generator` and draw the user's numbers. `fork_rng` would rewind other threads too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.ones_like if func is torch.randn_like else func)(*args, **kwargs or {})


def _probe(clone: Any, loop: _Loop, c_out: Array, c_skip: Array) -> tuple[Array, bool]:
    """Schedulers are linear, so one run on unit vectors gives every weight. A spare element shows any added noise."""
    steps = len(c_out)
    options: dict[str, Any] = {name: int(value) if name == "order" else value for name, value in loop.options}
    if "generator" in inspect.signature(clone.step).parameters:
        options["generator"] = torch.Generator("cpu")
    clone.is_scale_input_called = True
    latents = [torch.zeros(1, 1, 1, steps + 1, dtype=torch.float64, device="cpu")]
    for i, timestep in enumerate(torch.tensor(loop.timesteps, dtype=clone.timesteps.dtype, device="cpu")):
        output = latents[-1] * float(-c_skip[i] / c_out[i])
        output[..., i] += _AMPLITUDE / c_out[i]
        if loop.given_image:
            options[IMAGE] = output
        with _NoGlobalRandom():
            latents.append(clone.step(output, timestep, latents[-1], **options)[0].double())
    table = torch.cat(latents).flatten(1).numpy()
    return table[:, :-1] / _AMPLITUDE, bool(table[:, -1].any())
