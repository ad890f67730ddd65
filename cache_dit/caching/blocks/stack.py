"""One stack of blocks under the block cache: its settings, its state, and one forward pass through it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from cache_dit import hooks, ranks, trees
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.blocks.decision import CachedContextManager, DecisionInputs, Decisions
from cache_dit.caching.blocks.residuals import Calibrator, ResidualCache, Streams, Wiring, detached, sources, streams
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.storage import TensorStore, template
from cache_dit.hooks import Call
from cache_dit.models import blocks

_IMMUTABLE = (tuple, torch.Tensor)


@dataclass(frozen=True)
class Stack:
    """Blocks that share their settings. They are named by path, so that settings can be copied without the model."""

    paths: tuple[str, ...]
    config: BasicCacheConfig
    calibrator: Calibrator | None = None
    wiring: Wiring = ()
    forward_cls: type["StackForward"] | None = None  # None means `SkipMiddle`

    def blocks(self, model: Module) -> list[Module]:
        return [block for path in self.paths for block in blocks.blocks_at(model, path)]


class StackState:
    """One stack's counts during a run. Steps are numbered from the stack's own first call."""

    def __init__(self, stack: Stack, model: Module) -> None:
        self.stack, self.members = stack, stack.blocks(model)
        self.offloaded = {block: hooks.offloaded_parts(block) for block in self.members}
        self.parallelized = bool(getattr(model, "_is_parallelized", False))
        self.forward_cls = stack.forward_cls or SkipMiddle
        self.decisions: dict[int, Decisions] = {}  # by CFG branch; 0 is the main branch
        self.skips: dict[int, int] = defaultdict(int)  # these carry on over refreshes
        self.calls = 0  # since the last refresh
        self.refreshed = self.over = False
        self.swapped = stack.config.cfg_compute_first

    @property
    def refresh_is_due(self) -> bool:
        """Whether the next call starts afresh: a loop has ended, or `force_refresh_step_hint` is reached."""
        config = self.stack.config
        hinted = self.calls == config.force_refresh_step_hint
        return self.over or (hinted and (config.force_refresh_step_policy == "repeat" or not self.refreshed))

    def refresh(self, position: int) -> None:
        self.decisions, self.calls, self.refreshed, self.over = {}, 0, not self.over, False
        self.swapped = self.stack.config.cfg_compute_first != (position == 1)  # the step now begins with this branch

    def cfg_branch(self, position: int) -> int:
        return 1 - position if self.swapped and position < 2 else position

    def report(self, stats: CacheStats) -> CacheStats:
        config = self.stack.config
        if config.enable_separate_cfg is None:
            config = replace(config, enable_separate_cfg=stats.calls > stats.steps)
        options = {"cache_config": config, "name": self.stack.paths[0]}
        if self.stack.calibrator:
            options["calibrator_config"] = self.stack.calibrator
        figures: dict[str, Any] = {}
        for branch, prefix in enumerate(("", "cfg_")):
            decisions = self.decisions.get(branch) or self.forward_cls.decisions_cls()
            figures |= {prefix + name: value for name, value in decisions.figures(self.skips[branch]).items()}
        return replace(stats, cache_options=options, **figures)


class StackMemory:
    """The tensors that one stack stores from a branch's last computed call."""

    def __init__(self, stack: Stack, length: int, offload: bool) -> None:
        self.length = length  # how many block calls the stack makes; skip-layer guidance leaves some out
        self.offload = offload
        self.references = TensorStore(offload)  # by the index of the first skipped block, as `caches` are
        self.caches: dict[int, ResidualCache] = defaultdict(
            lambda: ResidualCache(stack.calibrator, stack.wiring, offload)
        )
        self.templates: dict[int, Any] = {}
        self.image: trees.Path | None = None  # where block Fn - 1 returns the image stream
        self.checked = False  # whether `SkipCheck` has passed; a call of another kind gets a new memory
        self.nbytes = 0

    def measure(self) -> None:
        self.nbytes = self.references.nbytes + sum(each.nbytes for each in self.caches.values())


class StackForward:
    """One forward pass through one stack. Blocks are indexed in call order, so lists may alternate or be joined."""

    decisions_cls = Decisions

    def __init__(self, state: StackState, cfg_branch: int, memory: StackMemory, manager: CachedContextManager):
        self.state, self.cfg_branch, self.memory, self.manager = state, cfg_branch, memory, manager
        self.config = state.stack.config
        if cfg_branch not in state.decisions:
            state.decisions[cfg_branch] = self.decisions_cls()
        self.decisions = state.decisions[cfg_branch]
        self.decisions.step += 1
        self.first, self.end = self.config.Fn_compute_blocks, memory.length - self.config.Bn_compute_blocks
        self.block_calls = self.saved = 0
        self.skipping = False

    def __call__(self, call: Call) -> object:
        self.block_calls += 1
        return self.forward(call, self.block_calls - 1)

    def forward(self, call: Call, block_index: int) -> object:
        raise NotImplementedError

    @property
    def can_skip(self) -> bool:
        """Whether the finished call stored the residuals that a later one needs in order to skip."""
        return all(each.ready for each in self.memory.caches.values())

    @property
    def is_regular(self) -> bool:
        """Whether the finished call made as many block calls as expected, and can be skipped next time."""
        return self.block_calls == self.memory.length and (self.first >= self.end or self.can_skip)

    def has_placeholder(self, block_index: int) -> bool:
        """Whether, on a skip, this block returns a placeholder in place of any value."""
        return False

    def decide_skip(
        self, block_index: int, probe: torch.Tensor, distance: float | None = None, threshold: float | None = None
    ) -> bool:
        """Decide whether to skip from `block_index` on, and record that. If not, `probe` becomes the new reference."""
        inputs = DecisionInputs(self.config, self.decisions, self.memory.references.get(block_index), distance)
        allowed = self.manager.decide(inputs, probe, self.state.parallelized, threshold)
        fits = inputs.reference is not None and inputs.reference.shape == probe.shape  # a static mask does not look
        if not (allowed and fits and self.memory.caches[block_index].ready):
            self.memory.references[block_index] = probe
            return False
        if not self.skipping:
            self.skipping = True
            self.decisions.skipped.append(self.decisions.step)
            self.state.skips[self.cfg_branch] += 1
        return True

    def undo_skip(self) -> None:
        """The call had to be computed after all."""
        if self.skipping:
            self.decisions.skipped.pop()
            self.state.skips[self.cfg_branch] -= 1


class Placeholders:
    """Outputs full of NaN, for blocks that do not run. Those of one shape share their memory."""

    def __init__(self) -> None:
        self._tensors: dict[object, torch.Tensor] = {}
        self._last: tuple[object, object] = None, None

    def like(self, template: object) -> object:
        if template is not self._last[0] or not isinstance(template, _IMMUTABLE):
            self._last = template, trees.map_tensors(self._tensor, template)
        return self._last[1]

    def _tensor(self, _: trees.Path, like: torch.Tensor) -> torch.Tensor:
        if not like.is_floating_point():
            raise TypeError(f"a block returns a tensor of {like.dtype}")
        key = like.shape, like.dtype, like.device
        if key not in self._tensors:
            self._tensors[key] = like.new_full(like.shape, torch.nan)
        return self._tensors[key]


class SkipMiddle(StackForward):
    """DBCache's forward pass. On a skip, the middle blocks return placeholders, and the last of them the forecast.

    Whatever the model adds between blocks (ControlNet, VACE) is then counted once, inside the residual. A model
    that uses a placeholder in some other way is found by `SkipCheck`, and on any later call by their NaN.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.middle = self.memory.caches[self.first]
        self.origin: torch.Tensor | None = None
        self.entering: Streams = {}
        self.placeholders = Placeholders()

    @property
    def can_skip(self) -> bool:
        return self.memory.image is not None and self.middle.ready

    def has_placeholder(self, block_index: int) -> bool:
        return self.first <= block_index < self.end - 1

    def __call__(self, call: Call) -> object:
        """`forward`, with a shortcut for the blocks between the first and the last skipped one, to save host time."""
        index = self.block_calls
        self.block_calls += 1
        if self.first < index < self.end - 1 and (like := self.memory.templates.get(index)) is not None:
            if not self.skipping:
                return call()
            if not self.state.offloaded[call.target]:
                self.saved += 1
                return self.placeholders.like(like)
        return self.forward(call, index)

    def forward(self, call: Call, block_index: int) -> object:
        if block_index < self.first:
            return self._probe(call, block_index)
        if block_index >= self.end:
            return call()
        return self._skip(call, block_index) if self.skipping else self._compute(call, block_index)

    def _probe(self, call: Call, block_index: int) -> object:
        memory, inputs = self.memory, streams(call.arguments)
        if not inputs:
            return call()
        name, image = next(iter(inputs.items()))
        if self.origin is None or self.origin.shape != image.shape:  # the first block, or the first after a join
            self.origin = image.clone()
        if block_index == 0 and memory.offload:
            for store in (memory.references, *self.middle.stores):
                store.prefetch()
        output = call()
        self.origin = ranks.shard_like(self.origin, output)
        if block_index == self.first - 1:
            if memory.image is None:
                continued = sources(inputs | {name: ranks.shard_like(image, output)}, output, self.state.stack.wiring)
                memory.image = {name: path for path, name in continued.items()}.get(name)
            self.entering = {path: detached(tensor) for path, tensor in trees.tensors(output).items()}
            if memory.image is not None:
                after = self.entering.pop(memory.image)
                self._decide(after - self.origin.to(after.device))
            self.origin = None
        return output

    def _decide(self, probe: torch.Tensor) -> None:
        main = self.state.decisions.get(0) if self.cfg_branch and not self.config.cfg_diff_compute_separate else None
        if not self.decide_skip(self.first, probe, main.distances.get(self.decisions.step) if main else None):
            for store in self.middle.stores:
                store.release()

    def _compute(self, call: Call, block_index: int) -> object:
        if block_index == self.first:
            self.entering = self.middle.clone_inputs(self.entering | streams(call.arguments))
        output = call()
        if block_index < self.end - 1:
            if block_index not in (templates := self.memory.templates):
                before = templates.get(block_index - 1)  # one object for a row of like blocks saves work on a skip
                templates[block_index] = before if _outline(before) == _outline(output) else template(output)
        else:
            self.middle.record(self.decisions.step, self.entering, streams(call.arguments), output)
            self.entering = {}
        return output

    def _skip(self, call: Call, block_index: int) -> object:
        self.saved += 1
        if parts := self.state.offloaded[call.target]:
            hooks.run_offload_hooks(parts)
        if block_index == self.first:
            self.entering |= self.middle.bases(call.arguments)
        if block_index < self.end - 1:
            return self.placeholders.like(self.memory.templates[block_index])
        entering, self.entering, self.placeholders = self.entering, {}, Placeholders()
        return self.middle.forecast(self.decisions.step, entering)


def _outline(output: object) -> list[object]:
    parts = [(t.shape, t.dtype, t.device) if isinstance(t, torch.Tensor) else id(t) for _, t in trees.leaves(output)]
    return [type(output), *parts]
