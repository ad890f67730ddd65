"""Guidance (CFG) parallelism: decide for each model call whether the halves of the ranks share it, and how."""

import enum
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from cache_dit import hooks, ranks, trees
from cache_dit.hooks import Call, Handler, HookOrder
from cache_dit.models import attention, conventions, internals
from cache_dit.models.weights import is_quantised
from cache_dit.parallel import inspection
from cache_dit.parallel.cfg import batches
from cache_dit.parallel.cfg.generation import CFGState
from cache_dit.parallel.comm import sync
from cache_dit.parallel.config import ParallelismConfig
from cache_dit.parallel.monitor import AnyRank, ModelMonitor
from cache_dit.parallel.structure import Structure

_KEPT = 256  # kinds of call whose output shapes are remembered


class CallSplit(enum.Enum):
    WHOLE = "every rank takes part in the whole call"
    BATCH = "each half takes half of the batch"
    CALL = "one half takes the call"


class CachedBranch(Protocol):
    """A guidance branch, as a block or layer cache keeps it."""

    position: int
    memory: dict[Any, Any]


class CFGModel:
    """A model's handler. `whole` shards a call's tokens over all the ranks, and `half` over this rank's half."""

    def __init__(
        self, config: ParallelismConfig, guidance: CFGState, whole: Handler | None, half: Handler | None
    ) -> None:
        self.config, self.guidance, self.whole, self.half = config, guidance, whole, half
        self.halves, self.group = guidance.halves, guidance.halves.group
        self._templates: dict[object, object] = {}  # outputs on the meta device, by kind of call
        self._batch_templates: dict[object, object] = {}  # None where the halves of the batch depend on each other
        self._splits: weakref.WeakKeyDictionary[CachedBranch, CallSplit] = weakref.WeakKeyDictionary()
        self._monitor = ModelMonitor(Module.children)
        self._routed: Handler | None = None

    def __call__(self, call: Call) -> object:
        with self.group.exclusive():
            return self._routed(call) if self._routed else self.route(call, None, None)

    def route(
        self, call: Call, branch: CachedBranch | None, cached: Callable[[], object] | None, separable: bool = True
    ) -> object:
        """Make a call on the ranks that it belongs to.

        A block or layer cache comes here first, with its own way to make the call, `cached`. So it stores a branch on
        the half that computes it, and must be able to do without the other: be `separable`.
        """
        guidance, halves = self.guidance, self.halves

        def compute(on_ranks: Handler) -> object:
            if cached is None:
                return on_ranks(call)
            self._routed = on_ranks  # for when the cache calls the model
            try:
                with ranks.sharded_over(halves.half.process_group):
                    return cached()
            finally:
                self._routed = None

        with halves.scope():
            inputs = list(trees.tensors(call.arguments).values())
            model, structure = trees.unwrapped(call.target), self._monitor.look(call)
            guidance.advance(call, branch.position if branch else None)
            split = self._choose(call, structure, branch is not None, separable)
            what = f"{inspection.describe_call(model, call.arguments)}, {split.value}"
            owner, kind = guidance.position % 2, _kind(call)
            if split is CallSplit.WHOLE and self.whole:
                halves.settle()
            elif not (split is CallSplit.CALL and kind in self._templates and halves.is_ahead(owner, inputs)):
                halves.settle()
                any_rank = self._monitor.agree(self.group, call, structure, what)
                if AnyRank.FOREIGN in any_rank and split is not CallSplit.WHOLE:
                    self._refuse("a hook, a processor or other code of your own must see them all")
                    split = CallSplit.WHOLE
            if split is CallSplit.CALL and kind in self._templates:
                self._note_split(branch, split)
                position, calls = guidance.position, guidance.tracker.calls_before
                defer = calls > position + 1 or (guidance.in_pipeline and not position)
                return halves.run_on(owner, lambda: compute(self._on_half), self._templates[kind], what, inputs, defer)
            if split is CallSplit.BATCH:
                kind = kind, batches.guesses(call), *map(type, structure.processors)
                if kind not in self._batch_templates:
                    output = self._try_batch(_past_handlers(call) if cached else call, kind)
                    if not cached:
                        return output
                if self._batch_templates[kind] is not None:
                    self._note_split(branch, split)
                    return compute(lambda call: self._on_batch(call, kind, cached is not None))
                split = CallSplit.WHOLE
            self._note_split(branch, split)
            if split is CallSplit.WHOLE and self.whole:
                return compute(self.whole)
            with halves.apart():
                output = compute(self._on_half)  # on both halves, to learn what such a call returns
            if split is CallSplit.WHOLE:
                return output
            _remember(self._templates, kind, _template(output) if _is_plain(output) else None)
            if branch and owner != halves.index:
                branch.memory.clear()
            return output

    def _choose(self, call: Call, structure: Structure, cached: bool, separable: bool) -> CallSplit:
        """A cache that stores what happens inside the model needs the same split at every step."""
        guidance, batch = self.guidance, len(batches.latents_of(call))
        guided = guidance.is_guided(call)
        split_batch = guided and batch % 2 == 0
        calls = guidance.tracker.calls_before
        if self.whole and guidance.in_pipeline and calls and not cached and not split_batch:
            guided = calls > 1 and not guidance.serial
        if not batch or not (guided or self.whole is None):
            return CallSplit.WHOLE
        reason = _obstacle(call, structure)
        if not split_batch and not separable:
            reason = "the cache's settings tie one branch to the other"
        if not split_batch and self._templates.get(_kind(call), ()) is None:
            reason = "the model returns more than tensors"
        if reason:
            self._refuse(reason)
        return CallSplit.WHOLE if reason else CallSplit.BATCH if split_batch else CallSplit.CALL

    def _refuse(self, reason: str) -> None:
        instead = "both halves of the ranks compute them all"
        instead += "" if self.guidance.automatic else ". Leave out cfg_size to shard the tokens instead"
        instead = "the tokens are sharded instead" if self.whole else instead
        self.guidance.notes.warn_once(
            "cfg_together", f"The guidance branches stay together, since {reason}; {instead}."
        )

    def _note_split(self, branch: CachedBranch | None, split: CallSplit) -> None:
        if branch:
            if self._splits.get(branch, split) is not split:
                branch.memory.clear()
            self._splits[branch] = split

    def _on_half(self, call: Call) -> object:
        """Make the call on this rank's half."""
        if self.half:
            return self.half(call)
        with torch.no_grad(), attention.using_backend(trees.unwrapped(call.target), self.config.attention_backend):
            return call()

    def _on_batch(self, call: Call, kind: object, cached: bool) -> object:
        def proceed(*args: object, **kwargs: object) -> object:
            with ranks.sharded_over(self.group.process_group):  # a block cache measures the whole batch
                return call.proceed(*args, **kwargs)

        part = batches.half_of(Call(call.target, call.args, call.kwargs, proceed), self.halves.index)
        with sync.between_collectives(self.group) if cached or self.config.shard_weights else nullcontext():
            output = self._on_half(part)
        sync.assert_in_sync(self.group, "its half of the batch")
        return batches.joined(self.halves, output, self._batch_templates[kind])

    def _try_batch(self, call: Call, kind: object) -> object:
        """Make the call whole and in halves, and note whether the results agree. Returns the whole call's output."""
        with self.halves.apart():
            output = self._on_half(call)
        try:
            with self.halves.apart():
                half = self._on_half(batches.half_of(call, self.halves.index))
            agrees = batches.agree(half, output, self.halves.index, is_quantised(call.target))
        except (AssertionError, LookupError, RuntimeError, ValueError):  # the model cannot take half of this batch
            if self.halves.half.state.lost:
                raise
            agrees = False
        failed = sync.assert_in_sync(self.group, "tried half of the batch", flags=not (agrees and _is_plain(output)))
        _remember(self._batch_templates, kind, None if failed else _template(output))
        if failed:
            self._refuse("half of the batch gives another result by itself")
        return output


def _obstacle(call: Call, structure: Structure) -> str | None:
    """Why the branches must stay together: one might affect the other. None if they need not."""
    for name, value in call.arguments.items():
        if not _is_plain(value) or (conventions.matches("state", name) and trees.tensors(value)):
            return f"the model may keep state in its `{name}`"
    for hook in internals.stateful_hooks(call.target):
        return f"diffusers' {hook.__name__} keeps state"
    names = (type(processor).__name__ for processor in structure.processors)
    return next((f"{name} looks at both" for name in names if conventions.matches("cross_branch", name)), None)


def _past_handlers(call: Call) -> Call:
    """The same call, going straight to the model, past the cache that has handed it to us and past our handler."""
    model = trees.unwrapped(call.target)

    def proceed(*args: object, **kwargs: object) -> object:
        with hooks.scoped(HookOrder.STEPS, {model: None}), hooks.scoped(HookOrder.PARALLEL, {model: None}):
            return model(*args, **kwargs)

    return Call(model, call.args, call.kwargs, proceed)


def _kind(call: Call) -> tuple[object, ...]:
    """What the shape of a call's output depends on. The length of the prompt is left out."""
    parts: list[object] = [torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")]
    for path, x in trees.leaves(call.arguments):
        if isinstance(x, Tensor):
            text = any(conventions.matches(kind, path[0]) for kind in ("prompt", "mask", "text_stream"))
            parts.append((path[0], x.dtype, None if text else x.shape))
        elif isinstance(x, bool | str):
            parts.append((path, x))
    return tuple(parts)


def _template(output: object) -> object:
    return trees.map_tensors(lambda _, x: torch.empty(x.shape, dtype=x.dtype, device="meta"), output)


def _remember(table: dict[object, object], kind: object, template: object) -> None:
    if len(table) >= _KEPT:
        table.clear()
    table[kind] = template


def _is_plain(tree: object) -> bool:
    return all(isinstance(leaf, (Tensor, *batches.PLAIN)) for _, leaf in trees.leaves(tree))
