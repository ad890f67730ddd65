"""The block cache: run the first and last blocks, and skip the middle while the first ones' residual holds still."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module

from cache_dit import blocks, trees
from cache_dit.caching import cut, inside
from cache_dit.caching.config import BasicCacheConfig
from cache_dit.caching.rules import CachedContextManager, Tally
from cache_dit.caching.shelf import Shelf, outline
from cache_dit.gates import Call
from cache_dit.run import Branch, Cache, Run
from cache_dit.summary import CacheStats

# In these classes each list of blocks decides for itself, as in cache-dit, if it is long enough.
_SEPARATE_LISTS = ("Bria", "Chroma", "Flux2", "HiDream", "HunyuanImage", "HunyuanVideo", "LongCatImage", "OvisImage")


@dataclass(frozen=True)
class Stack:
    """Blocks that share one decision. They are named by path, so that settings can be copied without the model."""

    paths: tuple[str, ...]
    config: BasicCacheConfig
    follower: cut.Follower = cut.reuse

    def blocks(self, model: Module) -> list[Module]:
        return [block for path in self.paths for block in blocks.blocks_at(model, path)]


@dataclass(frozen=True)
class BlockCache:
    config: BasicCacheConfig
    offload: bool = False
    manager: CachedContextManager = field(default_factory=CachedContextManager)

    def stacks(self, name: str, model: Module) -> list[Stack]:
        lists = blocks.find_stacks(model)
        lengths = [len(members) for members in lists.values()]
        ends = self.config.Fn_compute_blocks + self.config.Bn_compute_blocks
        separate = any(cls.__name__.startswith(_SEPARATE_LISTS) for cls in type(trees.unwrapped(model)).__mro__)
        if separate and min(lengths) >= ends < max(lengths):
            return [Stack((path,), self.config) for path in lists]
        return [Stack(tuple(lists), self.config)]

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


class _Ledger:
    """One stack's counts during a run. Steps are numbered from the stack's own first call."""

    def __init__(self, stack: Stack, members: list[Module]) -> None:
        self.stack, self.members = stack, members
        self.tallies: dict[int, Tally] = {}  # by branch; 0 is the main one
        self.skips: dict[int, int] = defaultdict(int)  # these carry on over refreshes
        self.calls = 0  # since the last refresh
        self.refreshed = self.over = False

    def refresh_is_due(self) -> bool:
        config = self.stack.config
        hinted = self.calls == config.force_refresh_step_hint
        due = self.over or (hinted and (config.force_refresh_step_policy == "repeat" or not self.refreshed))
        if due:
            self.tallies, self.calls, self.refreshed, self.over = {}, 0, not self.over, False
        self.calls += 1
        return due

    def report(self, stats: CacheStats) -> CacheStats:
        main, cfg = (self.tallies.get(side, Tally()) for side in (0, 1))
        return replace(
            stats,
            cache_options={"cache_config": self.stack.config, "name": self.stack.paths[0]},
            cached_steps=list(main.skipped),
            cfg_cached_steps=list(cfg.skipped),
            residual_diffs={str(step): distance for step, distance in main.distances.items()},
            cfg_residual_diffs={str(step): distance for step, distance in cfg.distances.items()},
            accumulated_cached_steps=self.skips[0],
            cfg_accumulated_cached_steps=self.skips[1],
        )


class _Memory:
    """What one stack remembers of a branch's last computed call."""

    def __init__(self, stack: Stack, length: int, offload: bool) -> None:
        self.length = length  # how many block calls the stack makes; skip-layer guidance leaves some out
        self.reference = Shelf(offload)
        self.middle = cut.Cut(stack.follower, offload)
        self.outlines: dict[int, Any] = {}
        self.image: trees.Path | None = None  # where block Fn - 1 returns the image stream

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes + self.middle.nbytes


class _Pass:
    """One model call's way through one stack. Blocks are known by their turn, so lists may alternate or join.

    On a skip, the middle blocks hand back placeholders and the last of them the forecast. Whatever the model does
    between blocks (ControlNet, VACE) is then counted once, inside the residual. The placeholders are NaN, so a model
    that uses one in some other way cannot go unnoticed.
    """

    def __init__(self, ledger: _Ledger, side: int, memory: _Memory, manager: CachedContextManager, model: Module):
        self.ledger, self.side, self.memory, self.manager = ledger, side, memory, manager
        self.parallelized = bool(getattr(model, "_is_parallelized", False))
        self.config = ledger.stack.config
        self.tally = ledger.tallies.setdefault(side, Tally())
        self.tally.step += 1
        self.first, self.end = self.config.Fn_compute_blocks, memory.length - self.config.Bn_compute_blocks
        self.turns = self.saved = 0
        self.skipping = False
        self.origin: torch.Tensor | None = None
        self.entering: dict[Any, torch.Tensor] = {}
        self.placeholders: dict[Any, torch.Tensor] = {}

    def __call__(self, call: Call) -> Any:
        turn, self.turns = self.turns, self.turns + 1
        if turn < self.first:
            return self._probe(call, turn)
        if turn >= self.end:
            return call()
        return self._skip(call, turn) if self.skipping else self._compute(call, turn)

    def _probe(self, call: Call, turn: int) -> Any:
        memory, inputs = self.memory, cut.streams(call.arguments)
        if not inputs:
            return call()
        name, image = next(iter(inputs.items()))
        if self.origin is None or self.origin.shape != image.shape:  # the first block, or the first after a join
            self.origin = image.clone()
        if turn == 0:
            for shelf in (memory.reference, *memory.middle.shelves):
                shelf.prefetch()
        output = call()
        if turn == self.first - 1:
            if memory.image is None:
                memory.image = {name: path for path, name in cut.sources(inputs, output).items()}.get(name)
            if memory.image is not None:
                after = trees.tensors(output)[memory.image].detach()
                self._decide(after - self.origin.to(after.device))
            self.origin = None
            self.entering = {path: t.detach() for path, t in trees.tensors(output).items() if path != memory.image}
        return output

    def _decide(self, probe: torch.Tensor) -> None:
        memory, tally = self.memory, self.tally
        main = self.ledger.tallies.get(0) if self.side and not self.config.cfg_diff_compute_separate else None
        borrowed = main.distances.get(tally.step) if main else None
        allowed = self.manager.decide(
            self.config, tally, probe, memory.reference.get("probe"), self.parallelized, borrowed
        )
        self.skipping = allowed and memory.middle.ready
        tally.streak = tally.streak + 1 if self.skipping else 0
        if self.skipping:
            tally.skipped.append(tally.step)
            self.ledger.skips[self.side] += 1
        else:
            memory.reference["probe"] = probe
            for shelf in memory.middle.shelves:
                shelf.release()

    def _compute(self, call: Call, turn: int) -> Any:
        middle = self.memory.middle
        if turn == self.first:
            self.entering = middle.keep(self.entering | cut.streams(call.arguments))
        output = call()
        if turn < self.end - 1:
            self.memory.outlines[turn] = outline(output)
        else:
            middle.record(self.tally.step, self.entering, cut.streams(call.arguments), output)
            self.entering = {}
        return output

    def _skip(self, call: Call, turn: int) -> Any:
        self.saved += 1
        inside.pass_over(call.target)
        if turn == self.first:
            self.entering |= cut.streams(call.arguments)
        if turn < self.end - 1:
            return trees.map_tensors(self._placeholder, self.memory.outlines[turn])
        entering, self.entering, self.placeholders = self.entering, {}, {}
        return self.memory.middle.forecast(self.tally.step, entering)

    def _placeholder(self, path: trees.Path, like: torch.Tensor) -> torch.Tensor:
        if not like.is_floating_point():
            raise TypeError(f"a block returns a tensor of {like.dtype}")
        key = like.shape, like.dtype, like.device
        if key not in self.placeholders:
            self.placeholders[key] = like.new_full(like.shape, torch.nan)
        return self.placeholders[key]


class _Blocks(Cache):
    def __init__(self, run: Run, policy: BlockCache) -> None:
        super().__init__(run)
        self.policy = policy
        self.ledgers: dict[str, list[_Ledger]] = {}

    def call(self, call: Call, branch: Branch) -> tuple[Any, float]:
        model = trees.unwrapped(call.target)
        if branch.model not in self.ledgers:
            self.policy.check({branch.model: model})
            stacks = self.policy.stacks(branch.model, model)
            self.ledgers[branch.model] = [_Ledger(stack, stack.blocks(model)) for stack in stacks]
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

    def _begin(self, ledger: _Ledger, branch: Branch, model: Module) -> _Pass:
        if ledger.refresh_is_due():
            for other in self.run.branches.values():
                other.memory.pop(ledger, None)
        if ledger not in branch.memory:
            branch.memory[ledger] = _Memory(ledger.stack, len(ledger.members), self.policy.offload)
        swapped = ledger.stack.config.cfg_compute_first and branch.position < 2
        side = 1 - branch.position if swapped else branch.position
        return _Pass(ledger, side, branch.memory[ledger], self.policy.manager, model)

    def _review(self, way: _Pass, branch: Branch, model: Module) -> None:
        name, where = type(model).__name__, " and ".join(way.ledger.stack.paths)
        if not way.turns:
            self.run.say(f"Nothing is skipped in {name}: its call does not pass through {where}.")
        elif way.turns != way.memory.length:
            branch.memory[way.ledger] = _Memory(way.ledger.stack, way.turns, self.policy.offload)
        elif way.first >= way.end:
            self.run.say(f"Nothing is skipped in {where}: Fn_compute_blocks and Bn_compute_blocks cover all of it.")
        elif way.memory.image is None or not way.memory.middle.ready:
            self.run.give_up(f"{name} has no valid cut, since the blocks in {where} do not hand on what they take")

    def _retreat(self, call: Call, passes: list[_Pass], reason: str) -> tuple[Any, float]:
        output = call()  # first, since an error of the model's own is no reason to blame the cut
        for way in passes:
            if way.skipping:
                way.tally.skipped.pop()
                way.ledger.skips[way.side] -= 1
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
