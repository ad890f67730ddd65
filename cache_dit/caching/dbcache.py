"""The block cache: run the first and last blocks, and skip the middle while the first ones' residual holds still."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch.nn import Module

from cache_dit import blocks, trees
from cache_dit.caching import inside
from cache_dit.caching.config import BasicCacheConfig
from cache_dit.caching.rules import CachedContextManager
from cache_dit.caching.stack import Ledger, Memory, Pass, Stack
from cache_dit.gates import Call
from cache_dit.run import Branch, Cache, CountedRun, Run
from cache_dit.summary import CacheStats

# A model's lists of blocks join into one stack, except where cache-dit's settings count blocks in another way:
# in these classes each list decides for itself, and in AuraFlow only the last list is cached.
_SEPARATE_LISTS = (
    "Boogu", "Bria", "Chroma", "Flux2", "HiDream", "HunyuanImage", "HunyuanVideo", "LongCatImage", "OvisImage"
)  # fmt: skip
_LAST_LIST = ("AuraFlow",)
# cache-dit takes a bare model of these classes to be called twice a step. We do unless its timestep moves on at once.
_GUIDED = (
    "Boogu", "Chroma", "ChronoEdit", "CogView4", "Cosmos", "GlmImage", "Helios", "HunyuanImage", "HunyuanVideo15",
    "JoyImage", "Kandinsky5", "Krea2", "LongCatImage", "OvisImage", "QwenImage", "SkyReelsV2", "Wan",
)  # fmt: skip


def _is_among(model: Module, prefixes: tuple[str, ...]) -> bool:
    return any(cls.__name__.startswith(prefixes) for cls in type(trees.unwrapped(model)).__mro__)


def layout(model: Module, ends: int = 0) -> list[tuple[str, ...]]:
    """The paths of each of a model's stacks. Lists too short for the `ends`, which always run, are joined."""
    lists = blocks.find_stacks(model)
    lengths = [len(members) for members in lists.values()]
    separate = _SEPARATE_LISTS + ("Flux",) * (os.environ.get("CACHE_DIT_FLUX_ENABLE_DUMMY_BLOCKS") == "0")
    if _is_among(model, separate) and min(lengths) >= ends < max(lengths):
        return [(path,) for path in lists]
    if _is_among(model, _LAST_LIST) and ends < lengths[-1]:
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


class _Blocks(Cache):
    def __init__(self, run: Run, policy: BlockCache) -> None:
        super().__init__(run)
        self.policy = policy
        self.ledgers: dict[str, list[Ledger]] = {}

    def call(self, call: Call, branch: Branch) -> tuple[Any, float]:
        model = trees.unwrapped(call.target)
        if branch.model not in self.ledgers:
            self.policy.check({branch.model: model})
            stacks = self.policy.stacks(branch.model, model)
            self.ledgers[branch.model] = [Ledger(stack, stack.blocks(model)) for stack in stacks]
            if isinstance(self.run, CountedRun):
                self.run.expects_guidance = _is_among(model, _GUIDED)
        passes = [self._begin(ledger, branch, model) for ledger in self.ledgers[branch.model]]
        try:
            output = inside.run_with(call, {block: way for way in passes for block in way.ledger.members})
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if not any(way.saved for way in passes):
                raise
            return self._retreat(call, passes, f"skipping its middle blocks raises {error!r}")
        saved = sum(way.saved for way in passes)
        if saved and any(t.isnan().any() for t in trees.tensors(output).values()):
            return self._retreat(call, passes, "its output depends on a middle block other than through the next one")
        for way in passes:
            self._review(way, branch, model)
        return output, 1 - saved / max(1, sum(way.turns for way in passes))

    def _begin(self, ledger: Ledger, branch: Branch, model: Module) -> Pass:
        if ledger.refresh_is_due(branch.position):
            for other in self.run.branches.values():
                other.memory.pop(ledger, None)
        if ledger not in branch.memory:
            branch.memory[ledger] = Memory(ledger.stack, len(ledger.members), self.policy.offload)
        manager = vars(model).get("_context_manager", self.policy.manager)  # a server may have put its own there
        return ledger.way(ledger, ledger.side(branch.position), branch.memory[ledger], manager, model)

    def _review(self, way: Pass, branch: Branch, model: Module) -> None:
        name, where = type(model).__name__, " and ".join(way.ledger.stack.paths)
        if not way.turns:
            self.run.say(f"Nothing is skipped in {name}: its call does not pass through {where}.")
        elif way.turns != way.memory.length:
            branch.memory[way.ledger] = Memory(way.ledger.stack, way.turns, self.policy.offload)
        elif way.first >= way.end:
            self.run.say(f"Nothing is skipped in {where}: Fn_compute_blocks and Bn_compute_blocks cover all of it.")
        elif not way.has_cut:
            self.run.give_up(f"{name} has no valid cut, since the blocks in {where} do not hand on what they take")

    def _retreat(self, call: Call, passes: list[Pass], reason: str) -> tuple[Any, float]:
        output = call()  # first, since an error of the model's own is no reason to blame the cut
        for way in passes:
            way.take_back()
        self.run.give_up(f"{type(trees.unwrapped(call.target)).__name__} has no valid cut, since {reason}")
        return output, 1.0

    def restart(self) -> None:
        for ledgers in self.ledgers.values():
            for ledger in ledgers:
                ledger.over = True

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        """An entry for each list that is a stack by itself, then the model's, with its last stack's counts."""
        ledgers = self.ledgers.get(model)
        if not ledgers:
            return [stats]
        entries = [ledger.report(stats) for ledger in ledgers]
        lists = {ledger.stack.paths: entry for ledger, entry in zip(ledgers, entries, strict=True)}
        own = [replace(lists[paths], stack=paths[0]) for paths in sorted(lists) if len(paths) == 1]
        return [*own, replace(entries[-1], cache_options=entries[0].cache_options)]
