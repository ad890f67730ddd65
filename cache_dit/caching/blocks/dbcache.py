"""The block cache's policy: it finds a model's stacks, and runs each call through them.

DBCache, from cache-dit, runs the first and last blocks, and skips the middle ones while the first ones' residual
changes little. With one first block it is ParaAttention's First Block Cache.
"""

import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch.nn import Module

from cache_dit import hooks, ranks, trees
from cache_dit.caching import session
from cache_dit.caching.bare.model_run import ModelRun
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.blocks.decision import CachedContextManager
from cache_dit.caching.blocks.skip_check import LONG_SKIP, SKIP_ERRORS, SkipCheck
from cache_dit.caching.blocks.stack import Stack, StackForward, StackMemory, StackState
from cache_dit.caching.runtime.run import Branch, Cache, Run
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.hooks import Call
from cache_dit.models import blocks, conventions

# For each model, the kinds of call that have passed `SkipCheck`. Hosts enable the cache anew for each request.
_checked: weakref.WeakKeyDictionary[Module, set[object]] = weakref.WeakKeyDictionary()


def _is_among(model: Module, family: str) -> bool:
    return any(conventions.matches(family, cls.__name__) for cls in type(trees.unwrapped(model)).__mro__)


def layout(model: Module, ends: int = 0) -> list[tuple[str, ...]]:
    """The paths of each of a model's stacks. Lists too short for the `ends`, which always run, are joined."""
    lists = blocks.find_stacks(model)
    lengths = [len(members) for members in lists.values()]
    split_flux = os.environ.get("CACHE_DIT_FLUX_ENABLE_DUMMY_BLOCKS") == "0" and _is_among(model, "flux")
    if (split_flux or _is_among(model, "separate_lists")) and min(lengths) >= ends < max(lengths):
        return [(path,) for path in lists]
    if _is_among(model, "last_list") and ends < lengths[-1]:
        return [tuple(lists)[-1:]]
    return [tuple(lists)]


@dataclass(frozen=True)
class BlockCache:
    config: BasicCacheConfig
    offload: bool = False
    manager: CachedContextManager = field(default_factory=CachedContextManager)
    given: Mapping[str, list[Stack]] = field(default_factory=dict)  # by model, in place of those that we would find

    def stacks(self, name: str, model: Module) -> list[Stack]:
        if name in self.given:
            return self.given[name]
        ends = self.config.Fn_compute_blocks + self.config.Bn_compute_blocks
        return [Stack(paths, self.config) for paths in layout(model, ends)]

    def check(self, models: dict[str, Module]) -> None:
        for name, model in models.items():
            for stack in self.stacks(name, model):
                first, last = stack.config.Fn_compute_blocks, stack.config.Bn_compute_blocks
                if first + last > (length := len(stack.blocks(model))):
                    raise ValueError(
                        f"Fn_compute_blocks={first} and Bn_compute_blocks={last} make {first + last} blocks,"
                        f" but {type(trees.unwrapped(model)).__name__} has {length} in {' and '.join(stack.paths)}"
                    )

    def start(self, run: Run) -> Cache:
        return _Blocks(run, self)


def _kind(call: Call, forwards: list[StackForward]) -> object:
    """What `SkipCheck`'s result depends on: which blocks are skipped, and which tensors and flags the call has."""
    leaves = trees.leaves(call.arguments)
    given = tuple((path, leaf is True) for path, leaf in leaves if leaf is not None)
    return given, *((each.state.stack.paths, each.first, each.end) for each in forwards)


def _needs_check(model: Module, call: Call, forwards: list[StackForward]) -> bool:
    """Whether a skip would use placeholders, in a kind of call that has not yet passed `SkipCheck`."""
    if all(each.memory.checked or not each.has_placeholder(each.first) for each in forwards):
        return False
    checked = _kind(call, forwards) in _checked.get(model, ())
    for each in forwards:
        each.memory.checked = checked
    return not checked


class _Blocks(Cache):
    counts_calls = stores_activations = True

    def __init__(self, run: Run, policy: BlockCache) -> None:
        super().__init__(run)
        self.policy = policy
        self.states: dict[str, list[StackState]] = {}
        configs = [policy.config, *(stack.config for stacks in policy.given.values() for stack in stacks)]
        self.separable = all(c.cfg_diff_compute_separate and c.force_refresh_step_hint is None for c in configs)

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        model = trees.unwrapped(call.target)
        with ranks.sharding_of(model, self.run.warn_once):
            return self._call(call, branch, model)

    def _call(self, call: Call, branch: Branch, model: Module) -> tuple[object, float]:
        if branch.model not in self.states:
            self.policy.check({branch.model: model})
            stacks = self.policy.stacks(branch.model, model)
            self.states[branch.model] = [StackState(stack, model) for stack in stacks]
            if isinstance(self.run, ModelRun):
                self.run.expects_guidance = _is_among(model, "guided")
        forwards = [self._begin(state, branch, model) for state in self.states[branch.model]]
        check = SkipCheck(forwards) if _needs_check(model, call, forwards) else None
        handlers = check.handlers() if check else {block: each for each in forwards for block in each.state.members}
        try:
            output = hooks.call_with_submodule_hooks(call, handlers, around=check or Call.__call__)
        except SKIP_ERRORS as error:
            if not any(forward.saved for forward in forwards):
                raise
            return self._recompute(call, forwards, f"that raises {error!r}")
        saved = sum(forward.saved for forward in forwards)
        if saved and any(math.isnan(t.sum().item().real) for t in trees.tensors(output).values()):
            return self._recompute(call, forwards, LONG_SKIP)
        if check and check.fault:
            self._give_up(model, check.fault)
        elif check and not saved and all(forward.is_regular for forward in forwards):
            _checked.setdefault(model, set()).add(_kind(call, forwards))
        for forward in forwards:
            self._review(forward, branch, model)
        return output, 1 - saved / max(1, sum(forward.block_calls for forward in forwards))

    def _begin(self, state: StackState, branch: Branch, model: Module) -> StackForward:
        if state.refresh_is_due:
            state.refresh(branch.position)
            for other in self.run.branches.values():
                other.memory.pop(state, None)
        state.calls += 1
        if state not in branch.memory:
            branch.memory[state] = StackMemory(state.stack, len(state.members), self.policy.offload)
        manager = session.manager_of(model) or self.policy.manager
        return state.forward_cls(state, state.cfg_branch(branch.position), branch.memory[state], manager)

    def _review(self, forward: StackForward, branch: Branch, model: Module) -> None:
        if not forward.skipping or forward.state.stack.calibrator:
            forward.memory.measure()
        name, where = type(model).__name__, " and ".join(forward.state.stack.paths)
        if not forward.block_calls:
            self.run.warn_once(
                "no_effect", f"Nothing is skipped in {name}: its call does not pass through {where}. Use speedup=."
            )
        elif forward.block_calls != forward.memory.length:
            branch.memory[forward.state] = StackMemory(forward.state.stack, forward.block_calls, self.policy.offload)
        elif forward.first >= forward.end:
            self.run.warn_once(
                "no_effect",
                f"Nothing is skipped in {where}: Fn_compute_blocks and Bn_compute_blocks cover all of it. Lower them.",
            )
        elif not forward.can_skip:
            self._give_up(model, f"those in {where} do not return their input's shape")

    def _give_up(self, model: Module, reason: str) -> None:
        self.run.fall_back(
            "blocks_not_skippable",
            f"{type(model).__name__} cannot skip its middle blocks, since {reason}; speedup= skips whole steps",
        )

    def _recompute(self, call: Call, forwards: list[StackForward], reason: str) -> tuple[object, float]:
        output = call()  # first, since an error of the model's own is not caused by skipping
        for forward in forwards:
            forward.undo_skip()
        self._give_up(trees.unwrapped(call.target), reason)
        return output, 1.0

    def restart(self) -> None:
        for states in self.states.values():
            for state in states:
                state.over = True

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        """An entry for each list that is a stack by itself, then the model's, with its last stack's counts."""
        states = self.states.get(model)
        if not states:
            return [stats]
        entries = [state.report(stats) for state in states]
        lists = {state.stack.paths: entry for state, entry in zip(states, entries, strict=True)}
        own = [replace(lists[paths], stack=paths[0]) for paths in sorted(lists) if len(paths) == 1]
        return [*own, replace(entries[-1], cache_options=entries[0].cache_options)]
