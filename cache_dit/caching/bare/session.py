"""The cache of a bare model: it finds where each generation begins, and keeps a run for each thread."""

import threading
import weakref
from dataclasses import dataclass, field

from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.bare.fingerprint import Fingerprint, fingerprint
from cache_dit.caching.bare.model_run import ModelRun
from cache_dit.caching.bare.run import BARE, BareRun
from cache_dit.caching.bare.scheduler_run import SchedulerRun
from cache_dit.caching.runtime import overrides, stats
from cache_dit.caching.runtime.run import PATIENCE, Policy
from cache_dit.hooks import Call
from cache_dit.logger import Notes
from cache_dit.models.protocols import Scheduler

_RESTARTS = (
    "the loop seems to begin again at every step: its timesteps go back and forth, or its latents do not continue"
    " the last ones, as when requests take turns or windows move; or each step has an override of its own."
    " Finish one request before the next, or give each request's scheduler to cache_dit.wrap_scheduler"
)


@dataclass
class _Generation:
    run: BareRun
    override: overrides.Override | None
    short: list[BareRun] = field(default_factory=list)  # the runs just before, if each had one step
    unrelated: bool = False  # whether this loop is known to change its latents at every step


class ModelSession:
    def __init__(self, policy: Policy, steps: int | None, calls_per_step: int | None) -> None:
        self.policy, self.steps, self.calls_per_step = policy, steps, calls_per_step
        self.scheduler: Scheduler | None = None
        self.notes = Notes()
        self._threads: weakref.WeakKeyDictionary[threading.Thread, _Generation] = weakref.WeakKeyDictionary()

    def __call__(self, call: Call) -> object:
        now, over = fingerprint(call), True
        try:
            run = self._run_of(call, now)
            output = run.answer(call, now)
            over = run.finished
            return output
        finally:
            if over:
                self._end()

    def _run_of(self, call: Call, now: Fingerprint) -> BareRun:
        """The run that this call belongs to: the thread's current one, or a new one."""
        last, override = self._threads.get(threading.current_thread()), overrides.in_force()
        if last is None or last.run.finished:
            return self._begin(call.target, override).run
        if last.run.serves_on(now) or (last.unrelated and not last.run.reverses(now)):
            return last.run
        if last.override is not override or last.run.ends_before(call, now):
            return self._begin_after(last, call, now, override)
        if isinstance(last.run, ModelRun) and (opening := last.run.calls_to_repeat(call, now)):
            last = self._begin(call.target, override)
            for seen, earlier in opening:
                last.run.answer(earlier, seen)
        return last.run

    def _begin_after(
        self, last: _Generation, call: Call, now: Fingerprint, override: overrides.Override | None
    ) -> BareRun:
        """Begin a new run. One that ended in its first step was a warm-up; several are a loop that we cannot follow."""
        short = [*last.short, last.run][-PATIENCE:] if not last.run.total_steps else []
        new = self._begin(call.target, override)
        following = [*(run.latest[-1].time for run in short[1:]), now.time]
        new.short, moves = short, set(map(BareRun.move_to, short, following))
        if len(short) == PATIENCE and moves in ({1}, {-1}):
            new.unrelated, new.run.direction = True, moves.pop()
            new.run.fall_back("unfollowed_loop", _RESTARTS)
            new.run.count_earlier(short)
        elif len(short) == PATIENCE:
            new.run.warn_once("unfollowed_loop", f"Little is skipped: {_RESTARTS}.")
        return new.run

    def _begin(self, model: Module, override: overrides.Override | None) -> _Generation:
        self._end()
        policy, steps, calls_per_step = self.policy, self.steps, self.calls_per_step
        if override:
            policy, steps = override.policy_for(model), override.steps or steps
            calls_per_step = override.calls_per_step or calls_per_step
        notes = Notes(self.notes)
        overrides.in_force(notes.warn_once)
        run: BareRun
        if self.scheduler is None:
            run = ModelRun(policy, notes, steps, calls_per_step)
        else:
            run = SchedulerRun(policy, notes, model, self.scheduler)
        stats.by_model.setdefault(trees.unwrapped(model), stats.Latest()).set(lambda: run.report(BARE))
        self._threads[threading.current_thread()] = generation = _Generation(run, override)
        return generation

    def _end(self) -> None:
        if generation := self._threads.pop(threading.current_thread(), None):
            generation.run.restart()

    def on_step(self, scheduler: Scheduler, arguments: trees.Arguments) -> object:
        generation = self._threads.get(threading.current_thread())
        if generation is None or not isinstance(run := generation.run, SchedulerRun):
            return next(iter(arguments.values()))
        return run.on_step(scheduler, arguments)

    def attach(self, model: Module) -> None:
        hooks.attach(model, hooks.HookOrder.STEPS, self)
        if self.scheduler is not None:
            self._unhook = hooks.attach_step(self.scheduler, self.on_step)

    def close(self) -> None:
        """Give the scheduler back as it was."""
        vars(self).pop("_unhook", lambda: None)()

    def reset(self) -> None:
        generations, self._threads = self._threads, weakref.WeakKeyDictionary()
        for generation in list(generations.values()):
            generation.run.clear_history()
