"""The dial for sampler functions in k-diffusion's form, which ComfyUI and Forge use too."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec

import torch

from cache_dit import checks, trees
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.runtime.stats import CacheStats, Latest
from cache_dit.caching.runtime.timesteps import level
from cache_dit.caching.samplers import probe
from cache_dit.caching.samplers.changes import changed_steps, respaced
from cache_dit.caching.steps.dial import Source, plan_key
from cache_dit.caching.steps.driver import Driver
from cache_dit.caching.steps.forecaster import sample_size
from cache_dit.caching.wrapper import WrapperRun, checked_changes, checked_source
from cache_dit.logger import Notes, init_logger

P = ParamSpec("P")
Sampler = Callable[..., torch.Tensor]
_GRADIENTS = "it needs gradients, which a skipped call does not have; if you need none, use torch.no_grad()"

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
    source, changes = checked_source(cache_config, speedup, min_computed_steps), checked_changes(changes_at, 0)
    checks.one_of("flow_matching", flow_matching, (True, False, None))
    if _is_wrapped(fn):  # wrapping again replaces the settings
        fn = vars(fn)["__wrapped__"]
    signature, notes, latest = _signature(fn), Notes(), Latest()

    @functools.wraps(fn)
    def sample(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        call, run = signature.bind(*args, **kwargs), _SamplerRun(fn, source, notes)
        run.start(call, changes, flow_matching)
        try:
            return fn(*call.args, **call.kwargs)
        finally:
            latest.set(run.report().copy)

    _latest[sample] = latest
    return sample


def latest_stats(sampler: object) -> list[CacheStats] | None:
    """The statistics of this caller's latest run of a wrapped sampler; None for anything else."""
    inner = inspect.unwrap(sampler, stop=_is_wrapped) if inspect.isfunction(sampler) else None
    return _latest[inner].get() if _is_wrapped(inner) else None


def _is_wrapped(sampler: object) -> bool:
    return inspect.isfunction(sampler) and sampler in _latest


def _signature(fn: Callable[..., object]) -> inspect.Signature:
    """A function that only forwards its `*args` is taken to have the usual first three."""
    signature = inspect.signature(fn)
    forwards = any(p.kind is p.VAR_POSITIONAL for p in list(signature.parameters.values())[:3])
    return inspect.signature(lambda model, x, sigmas, *args, **kwargs: None) if forwards else signature


class _SamplerRun(WrapperRun):
    """One call of a sampler. A step is one call of its model."""

    def __init__(self, fn: Sampler, source: Source, notes: Notes) -> None:
        super().__init__(getattr(fn, "__name__", type(fn).__name__), source, notes)
        self.fn, self.dtype = fn, torch.float32
        self.grad = True  # whether gradients were on at the last call; before the first, nothing turns them on
        self.driver: Driver | None = None
        self.arguments: trees.Arguments = {}  # what the model was last given, beside `x` and `sigma`

    def start(self, call: inspect.BoundArguments, changes_at: list[float], flow_matching: bool | None) -> None:
        """Plan the run, and put it in place of the model in `call`."""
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
        if self.driver and not self.exact:
            self._check(self.driver.needs_model(step), call)
        driver = None if self.exact else self.driver
        self.computed.append(not driver or driver.needs_model(step))
        if not driver:
            return call.run()
        sigma = float(self.sigmas[step])
        if not self.computed[-1]:
            return (x - sigma * driver.answer(step, None, x)).to(self.dtype)
        before = x.to(torch.float32, copy=True)  # a model may write into its input
        denoised = call.run()
        if denoised.requires_grad and torch.is_grad_enabled():
            self.fall_back("gradients", _GRADIENTS)
            return denoised
        self.dtype, derivative = denoised.dtype, (before - denoised.float()) / sigma
        repaid = driver.answer(step, derivative, before)
        self.held = max(self.held, driver.nbytes)
        return denoised if repaid is derivative else (before - sigma * repaid).to(self.dtype)

    def _check(self, computes: bool, call: probe.ModelCall) -> None:
        """Fall back if this call is not what was planned for. Only a computed step reads `sigma`: it is a host sync."""
        step, last, had_grad = len(self.computed), self.arguments, self.grad
        self.arguments, self.grad = call.others, torch.is_grad_enabled()
        same = last.keys() == call.others.keys() and all(last[name] is call.others[name] for name in last)
        if self.grad and (call.x.requires_grad or not had_grad):  # reward tuning turns them on for the last steps
            self.fall_back("gradients", _GRADIENTS)
        elif step >= len(self.sigmas) or call.x.shape != self.shape:
            self._refuse("it calls the model more often, or on other shapes, than in a trial run")
        elif step and not same and step not in self.changes:
            self.fall_back("conditioning_changes", "the model's arguments change at a sigma that changes_at= lacks")
        elif computes and not math.isclose(level(call.sigma), self.sigmas[step], rel_tol=0.02):  # it may be in bf16
            self._refuse("it is adaptive: its sigmas differ from those of a trial run")

    def _refuse(self, reason: str) -> None:
        self.fall_back("unsupported_sampler", reason)
