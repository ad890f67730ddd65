"""One generation: its denoising steps, its CFG branches, and the state that a cache keeps for them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.runtime import counters
from cache_dit.caching.runtime.conditions import Conditions
from cache_dit.caching.runtime.stats import CacheStats, counted
from cache_dit.caching.runtime.tracker import Tracker
from cache_dit.hooks import Call
from cache_dit.logger import Notes
from cache_dit.models import internals
from cache_dit.models.protocols import Scheduler

MAX_CALLS = 16  # per step and model; beyond that, what we take for one step is a loop that we cannot see
PATIENCE = 4  # steps in a row that make the history useless, before we warn


@dataclass(eq=False)
class Branch:
    """The calls of one model that have the same position in each step, such as CFG's unconditional pass."""

    model: str
    position: int
    conditions: Conditions
    memory: dict[Any, Any] = field(default_factory=dict)  # the cache's; emptied when it no longer applies

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.memory.values())


class Cache:
    """What one policy does during one run."""

    stores_activations = False  # from inside the model, not only its outputs
    separable = True  # if so, whether it can serve one CFG branch without seeing the others' calls
    counts_calls = False  # whether a bare model's steps are counted as cache-dit does; see `ModelRun`

    def __init__(self, run: "Run") -> None:
        self.run = run

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        """Compute or skip a call of a denoiser. Returns its output, and the fraction of its work that was done."""
        raise NotImplementedError

    def call_controlnet(self, call: Call, branch: Branch) -> object:
        """Compute or skip a call of a ControlNet."""
        return call()

    def step(self, scheduler: Scheduler, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Given the model's output after CFG, return what `scheduler.step` should get in its place."""
        return output

    def fork(self) -> "Cache":
        """A copy that goes on by itself, for samples that were edited. Not needed if it `stores_activations`."""
        raise NotImplementedError

    def restart(self) -> None:
        """A denoising loop has ended: free its tensors."""

    def nbytes(self) -> int:
        """The size of the tensors that are held outside `Branch.memory`."""
        return 0

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        """Add this policy's own statistics to those that the run has counted."""
        return [stats]


class Policy(Protocol):
    """A cache's settings. They hold no state, so that runs can share them."""

    def check(self, models: dict[str, Module]) -> None: ...

    def start(self, run: "Run") -> Cache: ...


class Run(Tracker[Branch]):
    """Sorts model calls into steps and branches. Subclasses know where a step ends."""

    steps: int | None = None  # in the current loop, once known
    fixed_prompt = False  # see `Conditions`
    usual_calls = 4  # a first step's further calls store nothing: they may be an unseen loop, and fill the memory

    def __init__(self, policy: Policy, notes: Notes) -> None:
        super().__init__()  # its `step` counts within the current loop
        self.branches: dict[tuple[str, int], Branch] = {}
        self.exact = False  # whether the rest runs uncached
        self.notes, self.warn_once = notes, notes.warn_once  # the run's own
        self._earlier_steps = 0
        self._invalidated: str | None = None  # what made the history useless in this step
        self._invalid_steps = 0  # such steps in a row
        self._work: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._peak: dict[str, int] = defaultdict(int)
        self._watched: dict[str, bool] = {}  # from a model's first skip on: whether it may have code that counts calls
        self.cache = policy.start(self)

    @property
    def total_steps(self) -> int:
        """The steps before this one, over all loops."""
        return self._earlier_steps + self.step

    @property
    def reported_step(self) -> int:
        return self.total_steps

    def advance(self, call: Call) -> None:
        """Move to the step that this call belongs to, if that has not been done."""

    def position_of(self, model: str) -> int:
        """The branch of the model's current call."""
        return sum(branch.model == model for branch in self.calls)

    def call(self, model: str, call: Call) -> object:
        self.advance(call)
        if model not in self._work and (other := internals.diffusers_cache(call.target)):
            self.fall_back("other_cache", f"the {model} has been given diffusers' own {other}; turn one of the two off")
        branch = self._branch(model, call)
        if branch and self.cache.stores_activations:  # under `cfg_size`, other ranks may have this branch
            parallel = hooks.attached(trees.unwrapped(call.target), hooks.HookOrder.PARALLEL)
            if route := getattr(parallel, "route", None):
                return route(call, branch, lambda: self._call(model, call, branch), self.cache.separable)
        return self._call(model, call, branch)

    def _call(self, model: str, call: Call, branch: Branch | None) -> object:
        made = counters.watching(call, self.warn_once) if self._watched.get(model) else call
        output, work = self.cache.call(made, branch) if branch else (call(), 1.0)
        if work < 1 and model not in self._watched:
            self._watched[model] = bool(counters.foreign_code(call.target))
        elif work == 1 and model in self._watched:
            self._watched[model] = False
        done = self._work[model]
        done.append((self.reported_step, work))
        if branch and work:
            self._drop(branch, branch.conditions.written(call))
            if branch.position >= self.usual_calls and not self.total_steps:
                branch.memory.clear()
            if torch.is_grad_enabled() and any(each.requires_grad for each in trees.tensors(output).values()):
                self.fall_back(
                    "gradients",
                    f"the {model}'s inputs or weights need gradients, which a skipped call does not have; if you need"
                    " none, use torch.no_grad()",
                )
        if work or done[-2:][0][1]:  # what is held grows only in a computed call, or in the step after it
            held = sum(branch.nbytes for branch in self.branches.values() if branch.model == model)
            self._peak[model] = max(self._peak[model], held + self.cache.nbytes())
        return output

    def call_controlnet(self, model: str, call: Call) -> object:
        self.advance(call)
        branch = self._branch(model, call, is_controlnet=True)
        return self.cache.call_controlnet(call, branch) if branch else call()

    def _branch(self, model: str, call: Call, is_controlnet: bool = False) -> Branch | None:
        position = self.position_of(model)
        if position >= MAX_CALLS:
            self.fall_back(
                "too_many_calls",
                f"the {model} is called over {MAX_CALLS} times in what seems to be one step; batch those calls",
            )
        if self.exact:
            return None
        if (branch := self.branches.get((model, position))) is None:
            branch = self.branches[model, position] = Branch(model, position, Conditions(self.fixed_prompt))
        change = branch.conditions.update(call)
        self._drop(branch, change, branch.conditions.rows)
        if change and is_controlnet:
            self.clear_history(rows=branch.conditions.rows)
        self.calls.append(branch)
        return branch

    def _drop(self, branch: Branch, reason: str | None, rows: torch.Tensor | None = None) -> None:
        if reason:
            self.forget([branch], rows)
            self._invalidated = self._invalidated or f"the {branch.model} has to run when {reason}"

    def clear_history(self, reason: str | None = None, rows: torch.Tensor | None = None) -> None:
        """The model, its conditioning or its latents have changed, so nothing stored may be used."""
        self._invalidated = self._invalidated or (reason and f"the model has to run when {reason}")
        self.forget(list(self.branches.values()), rows)

    def forget(self, branches: Sequence[Branch], rows: torch.Tensor | None = None) -> None:
        """Drop what these branches hold: at least for the `rows` of the batch that this mask picks, or for all."""
        for branch in branches:
            branch.memory.clear()

    def next_step(self) -> None:
        self.forget([branch for branch in self.branches.values() if branch not in self.calls])
        self._invalid_steps = self._invalid_steps + 1 if self._invalidated else 0
        if self._invalid_steps == PATIENCE:
            self.warn_once(
                "conditioning_changes",
                f"Little is skipped: {self._invalidated}, which happens at every step. Change it less often.",
            )
        self._invalidated = None
        super().next_step()

    def restart(self) -> None:
        """End the current loop, and keep only its statistics."""
        self._earlier_steps += self.step
        self.step, self.calls, self.branches = 0, [], {}
        self.cache.restart()

    def count_earlier(self, runs: Sequence["Run"]) -> None:
        """Count these runs, of one step each, as the steps before this one."""
        for step, run in enumerate(runs):
            for model, work in run._work.items():
                self._work[model] += [(step, share) for _, share in work]
        self._earlier_steps = len(runs)

    def fall_back(self, code: str, reason: str) -> None:
        """Run the rest uncached, and warn once with the reason."""
        if not self.exact:
            self.exact = True
            self.clear_history()
            self.warn_once(code, f"Running without the cache: {reason}.")

    def report(self, model: str) -> list[CacheStats]:
        stats = counted(model, self._work[model], self.notes)
        stats.bytes_held = self._peak[model]
        return self.cache.report(model, stats)
