"""The dial for sampler functions in k-diffusion's form, which ComfyUI and Forge use too."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import ParamSpec

import torch

from cache_dit import checks, trees
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.sources import overridden, source_of
from cache_dit.caching.runtime import overrides
from cache_dit.caching.runtime.stats import CacheStats, Latest, counted
from cache_dit.caching.samplers import probe
from cache_dit.caching.samplers.changes import changed_steps, respaced
from cache_dit.caching.steps.dial import Source, plan_key
from cache_dit.caching.steps.driver import Driver
from cache_dit.caching.steps.forecaster import sample_size
from cache_dit.logger import Notes, init_logger

P = ParamSpec("P")
Sampler = Callable[..., torch.Tensor]

# Each wrapped sampler's latest runs. They are no attribute, since a decorator's `functools.wraps` would copy that.
_latest: weakref.WeakKeyDictionary[object, Latest] = weakref.WeakKeyDictionary()


def wrap_sampler(
    fn: Callable[P, torch.Tensor],
    speedup: float | None = None,
    *,
    cache_config: Plan | Sequence[Plan] | None = None,
    min_computed_steps: int | None = None,
    changes_at: Iterable[float] = (),
    flow_matching: bool | None = None,
) -> Callable[P, torch.Tensor]:
    """Given a sampler `fn(model, x, sigmas, ...)`, return one with the same signature that calls `model` less often.

    `model(x, sigma, ...)` returns the denoised latents. The first three settings are those of `enable_cache`, and count
    its calls. `changes_at` holds the sigmas at which it becomes another function, as when its prompt switches.
    `flow_matching` says whether it is a flow model; by default it is one if no sigma is above 1.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a sampler function, fn(model, x, sigmas, ...); got {fn!r:.80}")
    if (source := source_of(cache_config, speedup, min_computed_steps)) is None:
        raise TypeError(f"a sampler's cache_config must be a plan or a list of plans; got {cache_config!r:.80}")
    checks.one_of("flow_matching", flow_matching, (True, False, None))
    changes = _checked_sigmas(changes_at)
    if _is_wrapped(fn):  # wrapping again replaces the settings
        fn = vars(fn)["__wrapped__"]
    signature, notes, latest = _signature(fn), Notes(), Latest()

    @functools.wraps(fn)
    def sample(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        call, run = signature.bind(*args, **kwargs), _SamplerRun(fn, source, Notes(notes))
        run.start(call, changes, flow_matching)
        try:
            return fn(*call.args, **call.kwargs)
        finally:
            stats = run.report()
            latest.set(lambda: [stats])

    _latest[sample] = latest
    return sample


def latest_stats(sampler: object) -> list[CacheStats] | None:
    """The statistics of this caller's latest run of a wrapped sampler; None for anything else."""
    inner = inspect.unwrap(sampler, stop=_is_wrapped) if inspect.isfunction(sampler) else None
    return _latest[inner].get() if _is_wrapped(inner) else None


def _checked_sigmas(changes_at: Iterable[float]) -> list[float]:
    if isinstance(changes_at, str) or not isinstance(changes_at, Iterable) or getattr(changes_at, "ndim", 1) != 1:
        raise TypeError(f"changes_at must be a list of sigmas; got {changes_at!r:.80}")
    sigmas = [sigma.item() if torch.is_tensor(sigma) else sigma for sigma in changes_at]
    for sigma in sigmas:
        checks.number("each sigma in changes_at", sigma, 0)
    return sigmas


def _is_wrapped(sampler: object) -> bool:
    return inspect.isfunction(sampler) and sampler in _latest


def _signature(fn: Callable[..., object]) -> inspect.Signature:
    """A function that only forwards its `*args` is taken to have the usual first three."""
    signature = inspect.signature(fn)
    forwards = any(p.kind is p.VAR_POSITIONAL for p in list(signature.parameters.values())[:3])
    return inspect.signature(lambda model, x, sigmas, *args, **kwargs: None) if forwards else signature


class _SamplerRun:
    """One call of a sampler. A step is one call of its model."""

    def __init__(self, fn: Sampler, source: Source, notes: Notes) -> None:
        self.fn, self.name, self.source, self.notes = fn, getattr(fn, "__name__", type(fn).__name__), source, notes
        self.computed: list[bool] = []
        self.held, self.dtype = 0, torch.float32
        self.errors: dict[int, float] = {}
        self.driver: Driver | None = None
        self.arguments: trees.Arguments = {}  # what the model was last given, beside `x` and `sigma`

    def start(self, call: inspect.BoundArguments, changes_at: list[float], flow_matching: bool | None) -> None:
        """Plan the run, and put it in place of the model in `call`."""
        if override := overrides.in_force(self.notes.warn_once):
            if source := overridden(self.source, override.config):
                self.source = source
            else:
                self.notes.warn_once("no_effect", "A sampler function takes only speedup= or a plan from an override.")
        if self.source.speedup != 1:
            self._plan(call, changes_at, flow_matching)
        name, model = next(iter(call.arguments.items()))
        if callable(model):
            call.arguments[name] = probe.ModelProxy(model, self.denoise, writable=True)

    def _plan(self, call: inspect.BoundArguments, changes_at: list[float], flow_matching: bool | None) -> None:
        x, grid = (list(call.arguments.values()) + [None] * 2)[1:3]
        if not torch.is_tensor(x) or not (isinstance(grid, list | tuple) or getattr(grid, "ndim", 0) == 1):
            return self._refuse("it takes no list of sigmas after `x`, so it is adaptive or chooses its own steps")
        if len(grid) < 2:  # as ComfyUI gives for no denoising
            return None
        try:
            solver, self.sigmas, renews_noise = probe.describe(self.fn, call, flow_matching)
        except probe.Unsupported as error:
            return self._refuse(str(error))
        except Exception as error:  # samplers have no common interface, so the probe can fail in any way
            init_logger(__name__).debug("%s cannot be probed", self.name, exc_info=True)
            return self._refuse(f"a trial run on a few numbers raises {error!r:.120}")
        rounding = max(torch.finfo(torch.result_type(torch.as_tensor(grid), 1.0)).eps, 1e-4)
        self.shape, self.changes = x.shape, changed_steps(self.sigmas, changes_at, rounding)
        forecaster = self.source.forecaster(solver, sample_size(x), plan_key(solver), self.notes.warn_once)
        planned, self.errors = forecaster.computed, forecaster.errors
        self.driver = Driver(forecaster, self.notes.warn_once, self.changes)
        if self.changes:
            self.driver.computed = respaced(planned, self.changes, solver.steps)
        count = len(self.driver.computed)
        if count - len(planned) > (solver.steps - len(planned)) / 4:  # that much of the saving is lost
            self.notes.warn_once(
                "conditioning_changes",
                f"The model changes at {len(self.changes)} of {solver.steps} steps, so {count} are computed instead of"
                f" {len(planned)}. Fewer switches of prompt, ControlNet or keyframe would save more.",
            )
        if renews_noise and count < solver.steps:
            self.notes.warn_once(
                "renewed_noise",
                f"{self.name} replaces nearly all of the noise at each step, which no forecast can follow, so the"
                " picture will be far from the uncached one. Use speedup=1, or a sampler such as euler.",
            )

    def denoise(self, call: probe.ModelCall) -> torch.Tensor:
        step, x = len(self.computed), call.x
        self._check(step, x, call.sigma, call.others)
        driver = self.driver
        self.computed.append(not driver or driver.needs_model(step))
        if not driver:
            return call.run()
        level = float(self.sigmas[step])
        if not self.computed[-1]:
            return (x - level * driver.answer(step, None, x)).to(self.dtype)
        before = x.to(torch.float32, copy=True)  # a model may write into its input
        denoised = call.run()
        if denoised.requires_grad and torch.is_grad_enabled():
            self._fall_back("gradients", "the model's output needs gradients, which a skipped call does not have")
            return denoised
        self.dtype, derivative = denoised.dtype, (before - denoised.float()) / level
        repaid = driver.answer(step, derivative, before)
        self.held = max(self.held, driver.nbytes)
        return denoised if repaid is derivative else (before - level * repaid).to(self.dtype)

    def _check(self, step: int, x: torch.Tensor, sigma: torch.Tensor, arguments: trees.Arguments) -> None:
        """Fall back if this call is not what was planned for. Only a computed step reads `sigma`: it is a host sync."""
        if not self.driver:
            return
        last, self.arguments = self.arguments, arguments
        same = last.keys() == arguments.keys() and all(last[name] is arguments[name] for name in last)
        if x.requires_grad and torch.is_grad_enabled():
            self._fall_back("gradients", "the latents need gradients, which a skipped call does not have")
        elif step >= len(self.sigmas) or x.shape != self.shape:
            self._refuse("it calls the model more often, or on other shapes, than in a trial run")
        elif step and not same and step not in self.changes:
            self._fall_back("conditioning_changes", "the model's arguments change at a sigma that changes_at= lacks")
        elif self.driver.needs_model(step):
            given = torch.as_tensor(sigma).flatten()[0]
            if not math.isclose(given.item(), self.sigmas[step], rel_tol=0.02):  # it may be in bfloat16
                self._refuse("it is adaptive: its sigmas differ from those of a trial run")

    def _refuse(self, reason: str) -> None:
        self._fall_back("unsupported_sampler", reason)

    def _fall_back(self, code: str, reason: str) -> None:
        self.driver = None
        self.notes.warn_once(code, f"Running {self.name} uncached: {reason}.")

    def report(self) -> CacheStats:
        stats = counted(self.name, list(enumerate(self.computed)), self.notes)
        options = {"name": self.name, "speedup": self.source.speedup}
        return replace(stats, cache_options=options, forecast_errors=self.errors, bytes_held=self.held)
