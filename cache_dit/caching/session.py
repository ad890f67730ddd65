"""An enabled cache: it starts a run for each generation, and keeps the latest one's statistics."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.bare.session import ModelSession
from cache_dit.caching.runtime import deferred, overrides
from cache_dit.caching.runtime.pipeline_run import PipelineRun
from cache_dit.caching.runtime.run import Policy
from cache_dit.caching.runtime.stats import CacheStats, Latest, by_model, callers
from cache_dit.hooks import Call, HookOrder
from cache_dit.logger import Notes
from cache_dit.models import internals, pipelines
from cache_dit.models.protocols import Scheduler, Target

_MANAGER = "_context_manager"


class PipelineSession:
    """The cache of a pipeline. Each call gets a run of its own, so exceptions and threads need no special case."""

    portable = True

    def __init__(self, policy: Policy) -> None:
        self.policy, self.notes = policy, Notes()
        self.runs = Latest()

    def __reduce__(self) -> tuple[object, ...]:
        return PipelineSession, (self.policy,)

    def adopt(self, pipe: Target) -> None:
        """`pipe` is a copy that has come with this session."""
        with suppress(AttributeError, TypeError):  # it has no model now, or the copy began at one, which is half made
            _mark(pipe, self)
            if manager := getattr(self.policy, "manager", None):
                for model in pipelines.denoisers(pipe).values():
                    expose_manager(model, manager)

    def __call__(self, call: Call) -> object:
        pipe, notes = call.target, Notes(self.notes)
        override = overrides.in_force(notes.warn_once)
        policy = override.policy_for(pipe) if override else self.policy
        run = PipelineRun(pipe, pipelines.denoisers(pipe), policy, notes)
        call = replace(call, kwargs=run.with_callbacks_hooked(call.kwargs))
        return deferred.run(call, run.hooked, functools.partial(self._finish, run, callers()))

    def _finish(self, run: PipelineRun, owners: list[object], succeeded: bool) -> None:
        if succeeded:
            run.review()
        run.restart()
        reports = {name: run.report(name) for name in run.models}
        self.runs.set([stats for report in reports.values() for stats in report].copy, owners)
        for name, model in run.models.items():
            by_model.setdefault(trees.unwrapped(model), Latest()).set(reports[name].copy, owners)
        vars(run).clear()  # the run and its cache hold each other, which would keep `del pipe` waiting

    def reset(self) -> None:
        self.runs = Latest()


Session = PipelineSession | ModelSession
Prepared = list[tuple[Target, Session | None]]  # sessions that are checked but not installed, each with its owner

# The sessions that cache each model. Pipelines made by `from_pipe` share their models.
_sessions: weakref.WeakKeyDictionary[Module, weakref.WeakSet[Session]] = weakref.WeakKeyDictionary()


def session_of(target: Target) -> Session | None:
    found = hooks.attached(target, HookOrder.STEPS)
    if not found and isinstance(target, Module):
        found = hooks.attached(trees.unwrapped(target), HookOrder.STEPS)
    return found if isinstance(found, Session) else None


def prepare(target: Target, policy: Policy, steps: int | None = None, calls_per_step: int | None = None) -> Session:
    """Check that `policy` fits `target`, which is not changed. The other arguments are for a bare model."""
    models = pipelines.denoisers(target)
    for name, model in models.items():
        if other := internals.diffusers_cache(model):
            raise ValueError(
                f"the {name} already has diffusers' own {other}; remove it first, with its disable_cache()"
            )
    policy.check(models)
    return PipelineSession(policy) if pipelines.is_pipeline(target) else ModelSession(policy, steps, calls_per_step)


def give_scheduler(target: Target, session: Session | None, scheduler: Any) -> None:
    """Have a prepared session follow the scheduler that a bare model's loop steps."""
    if not hooks.can_hook_step(scheduler):
        raise TypeError(f"scheduler must be a scheduler object, with a `step` method; got {scheduler!r:.80}")
    if isinstance(session, ModelSession):
        session.scheduler = scheduler
    elif session and scheduler is not getattr(target, "scheduler", None):
        raise ValueError("scheduler= is for a bare model; a pipeline's cache follows pipe.scheduler, so set that")


def install(target: Target, session: Session | None) -> None:
    """Replace whatever cache `target` has; None leaves it with none."""
    reset(target)
    _mark(target, session)
    if not isinstance(target, Module) or pipelines.is_pipeline(target):
        hooks.detach(target, HookOrder.STEPS)
        if session:
            hooks.attach(target, HookOrder.STEPS, session)
        return
    for model in (target, trees.unwrapped(target)):
        if isinstance(before := session_of(model), ModelSession):
            before.close()
        hooks.detach(model, HookOrder.STEPS)
        vars(model).pop(_MANAGER, None)
    if isinstance(session, ModelSession):
        session.attach(target)
        if manager := getattr(session.policy, "manager", None):
            expose_manager(target, manager)


class _Unmarked:
    """A cached model's `__getstate__`. A copy of the model has no cache, so it gets no sign of one either."""

    def __init__(self, model: Module) -> None:
        self.model = weakref.ref(model)

    def __call__(self) -> dict[str, object]:
        model = self.model()
        assert model is not None
        state = type(model).__getstate__(model)
        return {name: value for name, value in state.items() if name not in ("__getstate__", "_is_cached", _MANAGER)}


def _mark(target: Target, session: Session | None) -> None:
    """Set or clear `_is_cached`, which cache-dit's clients read. flux-fast picks its compile mode by it."""
    _set_mark(target, session is not None)
    for model in pipelines.models_of(target):
        users = _sessions.setdefault(model, weakref.WeakSet())
        if before := session_of(target):
            users.discard(before)
        if session:
            users.add(session)
        _set_mark(model, bool(users))


def _set_mark(part: Target, cached: bool) -> None:
    own = vars(part)
    own.pop("_is_cached", None)
    if isinstance(own.get("__getstate__"), _Unmarked):
        del own["__getstate__"]
    if cached:
        own["_is_cached"] = True
    if cached and isinstance(part, Module) and not pipelines.is_pipeline(part):
        own.setdefault("__getstate__", _Unmarked(part))


def expose_manager(model: Module, manager: object) -> None:
    """Put the block cache's `CachedContextManager` where servers look for it, unless the model has one."""
    vars(trees.unwrapped(model)).setdefault(_MANAGER, manager)


def manager_of(model: Module) -> Any:
    """The model's `CachedContextManager`, which a server may have replaced, or None."""
    return vars(model).get(_MANAGER)


@contextmanager
def temporarily(target: Target, policy: Policy | None, scheduler: Scheduler | None = None) -> Iterator[None]:
    """Run a pipeline or a bare model under `policy`, or with no cache at all, and then put back what it had."""
    session = prepare(target, policy) if policy else None
    if scheduler is not None:
        give_scheduler(target, session, scheduler)
    before = hooks.attached(target, HookOrder.STEPS)
    models = pipelines.models_of(target)
    reports = {model: by_model.pop(model) for model in models if model in by_model}
    unhooked = [model for model in models if model is not target]
    steps = hooks.hook_step(session.on_step, [scheduler]) if isinstance(session, ModelSession) and scheduler else None
    try:
        hooks.attach(target, HookOrder.STEPS, session or Call.__call__)
        with hooks.scoped(HookOrder.STEPS, dict.fromkeys(unhooked)), overrides.applied(None), steps or nullcontext():
            yield
    finally:
        hooks.detach(target, HookOrder.STEPS)
        if before:
            hooks.attach(target, HookOrder.STEPS, before)
        for model in models:
            by_model.pop(model, None)
        by_model.update(reports)


def reset(target: Target) -> None:
    models = pipelines.denoisers(target).values()
    for owner in (target, *models):
        if session := session_of(owner):
            session.reset()
    for model in models:
        by_model.pop(trees.unwrapped(model), None)


def latest(target: Target) -> list[CacheStats]:
    models = pipelines.denoisers(target).values()
    if isinstance(session := session_of(target), PipelineSession):
        return session.runs.get()
    own = [model for model in models if model is target or session_of(model)]
    return [stats for model in own for stats in by_model.get(trees.unwrapped(model), Latest()).get()]
