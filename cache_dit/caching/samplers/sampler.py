"""The dial for sampler functions in k-diffusion's form, which ComfyUI and Forge use too."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from cache_dit import checks
from cache_dit.caching.runtime import overrides
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.samplers import probe
from cache_dit.caching.samplers.probe import ModelProxy, Unsupported
from cache_dit.caching.steps.dial import Dial
from cache_dit.caching.steps.forecaster import Forecaster, sample_size
from cache_dit.logger import Notes, init_logger

P = ParamSpec("P")

# Each wrapped sampler's latest run. It is no attribute, since a decorator's `functools.wraps` would copy that.
_latest: weakref.WeakKeyDictionary[object, list[CacheStats]] = weakref.WeakKeyDictionary()


def wrap_sampler(fn: Callable[P, torch.Tensor], speedup: float | None = None) -> Callable[P, torch.Tensor]:
    """Given a sampler `fn(model, x, sigmas, ...)`, return one with the same signature that calls `model` less often.

    `model(x, sigma, ...)` returns the denoised latents. `speedup` is that of `enable_cache`, and counts those calls.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a sampler function, fn(model, x, sigmas, ...); got {fn!r:.80}")
    if speedup is not None:
        checks.number("speedup", speedup, 1)
    if _is_wrapped(fn):  # wrapping again replaces the setting
        fn = vars(fn)["__wrapped__"]
    signature, notes = _signature(fn), Notes()

    @functools.wraps(fn)
    def sample(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        call = signature.bind(*args, **kwargs)
        run = _SamplerRun(fn, call, Dial(speedup), notes)
        try:
            return fn(*call.args, **call.kwargs)
        finally:
            _latest[sample] = [run.report()]

    _latest[sample] = []
    return sample


def latest_stats(sampler: object) -> list[CacheStats] | None:
    """The statistics of a wrapped sampler's latest run; None for anything else."""
    inner = inspect.unwrap(sampler, stop=_is_wrapped) if inspect.isfunction(sampler) else None
    return _latest[inner] if _is_wrapped(inner) else None


def _is_wrapped(sampler: object) -> bool:
    return inspect.isfunction(sampler) and sampler in _latest


def _signature(fn: Callable[..., object]) -> inspect.Signature:
    """A function that only forwards its `*args` is taken to have the usual first three."""
    signature = inspect.signature(fn)
    forwards = any(p.kind is p.VAR_POSITIONAL for p in list(signature.parameters.values())[:3])
    return inspect.signature(lambda model, x, sigmas, *args, **kwargs: None) if forwards else signature


class _SamplerRun:
    """One call of a sampler. It puts itself in place of the model in `call`; a step is one call of that model."""

    def __init__(self, fn: Callable[..., torch.Tensor], call: inspect.BoundArguments, dial: Dial, notes: Notes) -> None:
        self.name, self.dial, self._notes = getattr(fn, "__name__", type(fn).__name__), dial, notes
        self.warnings: list[str] = []
        self.computed: list[bool] = []
        self.held, self.dtype = 0, torch.float32
        self.errors: dict[int, float] = {}
        self.forecaster: Forecaster | None = None
        if override := overrides.in_force():
            if isinstance(override.config, Dial):
                self.dial = override.config
            else:
                self.warn_once("A sampler function takes only `speedup` from an override, so it keeps its own.")
        (name, model), *others = call.arguments.items()
        if self.dial.speedup != 1:
            self._plan(fn, call, [value for _, value in others])
        if callable(model):
            self.model = model
            call.arguments[name] = ModelProxy(model, self.denoise, writable=True)

    def _plan(self, fn: Callable[..., torch.Tensor], call: inspect.BoundArguments, others: list[Any]) -> None:
        x, sigmas = (others + [None] * 2)[:2]
        if not torch.is_tensor(x) or not (isinstance(sigmas, list | tuple) or getattr(sigmas, "ndim", 0) == 1):
            return self.fall_back("it takes no list of sigmas after `x`, so it is adaptive or chooses its own steps")
        if len(sigmas) < 2:  # as ComfyUI gives for no denoising
            return None
        try:
            solver, self.sigmas = probe.describe(fn, call)
        except Unsupported as error:
            return self.fall_back(str(error))
        except Exception as error:  # samplers have no common interface, so the probe can fail in any way
            init_logger(__name__).debug("%s cannot be probed", self.name, exc_info=True)
            return self.fall_back(f"a trial run with a stand-in for the model raises {error!r:.120}")
        self.shape = x.shape
        self.forecaster = self.dial.forecaster(solver, sample_size(x), {}, self.warn_once)
        self.errors = self.forecaster.errors

    def denoise(self, x: torch.Tensor, sigma: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        step = len(self.computed)
        if self.forecaster and (reason := self._strays(step, x, sigma)):
            self.fall_back(reason)
        forecaster = self.forecaster
        self.computed.append(not forecaster or forecaster.should_compute(step))
        if not forecaster:
            return self.model(x, sigma, *args, **kwargs)
        level = float(self.sigmas[step])
        if not self.computed[-1]:
            return (x - level * forecaster.forecast(step, x)).to(self.dtype)
        before = x.to(torch.float32, copy=True)  # a model may write into its input
        denoised = self.model(x, sigma, *args, **kwargs)
        self.dtype, derivative = denoised.dtype, (before - denoised.float()) / level
        repaid = forecaster.observe(step, derivative, before)
        self.held = max(self.held, forecaster.nbytes)
        if step == max(forecaster.computed) and (advice := forecaster.advice()):
            self.warn_once(advice)
        return denoised if repaid is derivative else (before - level * repaid).to(self.dtype)

    def _strays(self, step: int, x: torch.Tensor, sigma: torch.Tensor) -> str | None:
        """How this call differs from the trial run's. Only a computed step reads `sigma`: that is a host sync."""
        if x.requires_grad and torch.is_grad_enabled():
            return "the latents need gradients, which a skipped call does not have"
        if step >= len(self.sigmas) or x.shape != self.shape:
            return "it calls the model more often, or on other shapes, than in a trial run"
        if self.forecaster and self.forecaster.should_compute(step):
            given = torch.as_tensor(sigma).flatten()[0]
            if not math.isclose(given.item(), self.sigmas[step], rel_tol=0.02):  # it may be in bfloat16
                return "it is adaptive: its sigmas differ from those of a trial run"
        return None

    def fall_back(self, reason: str) -> None:
        self.forecaster = None
        self.warn_once(f"Running {self.name} without the cache: {reason}.")

    def warn_once(self, text: str) -> None:
        self.warnings.append(text)
        self._notes.warn_once(text)

    def report(self) -> CacheStats:
        steps = len(self.computed)
        skipped = [step for step in range(steps) if not self.computed[step]]
        return CacheStats(
            cache_options={"name": self.name, "speedup": self.dial.speedup},
            name=self.name,
            steps=steps,
            computed_steps=[step for step in range(steps) if self.computed[step]],
            cached_steps=skipped,
            accumulated_cached_steps=len(skipped),
            accumulated_executed_steps=steps,
            accumulated_transformer_executed_steps=steps,
            calls=steps,
            work=steps - len(skipped),
            forecast_errors=self.errors,
            bytes_held=self.held,
            notes=self.warnings,
        )
