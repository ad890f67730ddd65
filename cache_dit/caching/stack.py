"""One stack of blocks under the block cache: its settings, its counts, and a call's way through it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from cache_dit import blocks, trees
from cache_dit.caching import cut, inside
from cache_dit.caching.config import BasicCacheConfig
from cache_dit.caching.rules import CachedContextManager, Question, Tally
from cache_dit.caching.shelf import Shelf, outline
from cache_dit.gates import Call
from cache_dit.summary import CacheStats


@dataclass(frozen=True)
class Stack:
    """Blocks that share their settings. They are named by path, so that settings can be copied without the model."""

    paths: tuple[str, ...]
    config: BasicCacheConfig
    calibrator: cut.Calibrator | None = None
    wiring: cut.Wiring = ()
    way: type["Pass"] | None = None  # how a call goes through it, if not as `SkipMiddle` does

    def blocks(self, model: Module) -> list[Module]:
        return [block for path in self.paths for block in blocks.blocks_at(model, path)]


class Ledger:
    """One stack's counts during a run. Steps are numbered from the stack's own first call."""

    def __init__(self, stack: Stack, members: list[Module]) -> None:
        self.stack, self.members = stack, members
        self.way = stack.way or SkipMiddle
        self.tallies: dict[int, Tally] = {}  # by side; 0 is the main branch
        self.skips: dict[int, int] = defaultdict(int)  # these carry on over refreshes
        self.calls = 0  # since the last refresh
        self.refreshed = self.over = False
        self.swapped = stack.config.cfg_compute_first

    def refresh_is_due(self, position: int) -> bool:
        config = self.stack.config
        hinted = self.calls == config.force_refresh_step_hint
        due = self.over or (hinted and (config.force_refresh_step_policy == "repeat" or not self.refreshed))
        if due:
            self.tallies, self.calls, self.refreshed, self.over = {}, 0, not self.over, False
            self.swapped = config.cfg_compute_first != (position == 1)  # the step now begins with this branch
        self.calls += 1
        return due

    def side(self, position: int) -> int:
        return 1 - position if self.swapped and position < 2 else position

    def report(self, stats: CacheStats) -> CacheStats:
        config = self.stack.config
        if config.enable_separate_cfg is None:
            config = replace(config, enable_separate_cfg=stats.calls > stats.steps)
        options = {"cache_config": config, "name": self.stack.paths[0]}
        if self.stack.calibrator:
            options["calibrator_config"] = self.stack.calibrator
        figures = {
            prefix + name: value
            for side, prefix in enumerate(("", "cfg_"))
            for name, value in (self.tallies.get(side) or self.way.new_tally()).figures(self.skips[side]).items()
        }
        return replace(stats, cache_options=options, **figures)


class Memory:
    """What one stack remembers of a branch's last computed call."""

    def __init__(self, stack: Stack, length: int, offload: bool) -> None:
        self.length = length  # how many block calls the stack makes; skip-layer guidance leaves some out
        self.references = Shelf(offload)  # by the turn at which a cut begins, as are the cuts
        self.cuts: dict[int, cut.Cut] = defaultdict(lambda: cut.Cut(stack.calibrator, stack.wiring, offload))
        self.outlines: dict[int, Any] = {}
        self.image: trees.Path | None = None  # where block Fn - 1 returns the image stream

    @property
    def nbytes(self) -> int:
        return self.references.nbytes + sum(each.nbytes for each in self.cuts.values())


class Pass:
    """One model call's way through one stack. Blocks are known by their turn, so lists may alternate or join."""

    new_tally = Tally

    def __init__(self, ledger: Ledger, side: int, memory: Memory, manager: CachedContextManager, model: Module):
        self.ledger, self.side, self.memory, self.manager = ledger, side, memory, manager
        self.parallelized = bool(getattr(model, "_is_parallelized", False))
        self.config = ledger.stack.config
        self.tally = ledger.tallies.setdefault(side, self.new_tally())
        self.tally.step += 1
        self.first, self.end = self.config.Fn_compute_blocks, memory.length - self.config.Bn_compute_blocks
        self.turns = self.saved = 0
        self.skipping = False

    def __call__(self, call: Call) -> Any:
        self.turns += 1
        return self.answer(call, self.turns - 1)

    def answer(self, call: Call, turn: int) -> Any:
        raise NotImplementedError

    @property
    def has_cut(self) -> bool:
        """Whether the finished call left something that a later one can skip with."""
        return all(each.ready for each in self.memory.cuts.values())

    def may_skip(
        self, turn: int, probe: torch.Tensor, borrowed: float | None = None, threshold: float | None = None
    ) -> bool:
        """Decide on the cut that begins at `turn`. If it has to run, `probe` becomes its reference."""
        question = Question(self.config, self.tally, self.memory.references.get(turn), borrowed)
        if not (self.manager.decide(question, probe, self.parallelized, threshold) and self.memory.cuts[turn].ready):
            self.memory.references[turn] = probe
            return False
        if not self.skipping:
            self.skipping = True
            self.tally.skipped.append(self.tally.step)
            self.ledger.skips[self.side] += 1
        return True

    def take_back(self) -> None:
        """The call had to be computed after all."""
        if self.skipping:
            self.tally.skipped.pop()
            self.ledger.skips[self.side] -= 1


class SkipMiddle(Pass):
    """On a skip, the middle blocks hand back placeholders and the last of them the forecast.

    Whatever the model does between blocks (ControlNet, VACE) is then counted once, inside the residual. The
    placeholders are NaN, so a model that uses one in some other way cannot go unnoticed.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.middle = self.memory.cuts[self.first]
        self.origin: torch.Tensor | None = None
        self.entering: dict[Any, torch.Tensor] = {}
        self.placeholders: dict[Any, torch.Tensor] = {}

    @property
    def has_cut(self) -> bool:
        return self.memory.image is not None and self.middle.ready

    def answer(self, call: Call, turn: int) -> Any:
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
            for shelf in (memory.references, *self.middle.shelves):
                shelf.prefetch()
        output = call()
        if turn == self.first - 1:
            if memory.image is None:
                continued = cut.sources(inputs, output, self.ledger.stack.wiring)
                memory.image = {name: path for path, name in continued.items()}.get(name)
            if memory.image is not None:
                after = trees.tensors(output)[memory.image].detach()
                self._decide(after - self.origin.to(after.device))
            self.origin = None
            self.entering = {path: t.detach() for path, t in trees.tensors(output).items() if path != memory.image}
        return output

    def _decide(self, probe: torch.Tensor) -> None:
        main = self.ledger.tallies.get(0) if self.side and not self.config.cfg_diff_compute_separate else None
        if not self.may_skip(self.first, probe, main.distances.get(self.tally.step) if main else None):
            for shelf in self.middle.shelves:
                shelf.release()

    def _compute(self, call: Call, turn: int) -> Any:
        if turn == self.first:
            self.entering = self.middle.keep(self.entering | cut.streams(call.arguments))
        output = call()
        if turn < self.end - 1:
            self.memory.outlines[turn] = outline(output)
        else:
            self.middle.record(self.tally.step, self.entering, cut.streams(call.arguments), output)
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
        return self.middle.forecast(self.tally.step, entering)

    def _placeholder(self, path: trees.Path, like: torch.Tensor) -> torch.Tensor:
        if not like.is_floating_point():
            raise TypeError(f"a block returns a tensor of {like.dtype}")
        key = like.shape, like.dtype, like.device
        if key not in self.placeholders:
            self.placeholders[key] = like.new_full(like.shape, torch.nan)
        return self.placeholders[key]
