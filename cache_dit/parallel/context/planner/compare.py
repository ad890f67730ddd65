"""Compare a block's run on each rank's shard with its run on the full sequence.

A plan stands only if every shard of the queries, keys, values, masks and outputs equals the full run's. The inputs are
random, so that this does not rest on one call's values, such as a mask that is all ones. Nothing is sent.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.models import conventions
from cache_dit.models.tolerance import allclose
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.shards import Layout, Shard, Split
from cache_dit.parallel.context.attention.intercept import AttentionCall
from cache_dit.parallel.context.attention.kernels import SDPA
from cache_dit.parallel.context.planner.plan import AttentionPlan, BlockPlan, MaskForm, Splits, shard_arguments
from cache_dit.parallel.context.planner.probe import AttentionProbe, SourceProbe, sketch

Runner = Callable[[trees.Arguments, AttentionProbe], object]  # runs the block on these arguments, under this probe


class Attempt(NamedTuple):
    splits: Splits
    progress: tuple[int, int]  # ranks passed, then operations run
    plan: BlockPlan | None = None
    failure: str = ""


class FullRun:
    """A block's run on the full sequence. Of `arguments` only the shapes count; only sketches of results are kept."""

    def __init__(self, run: Runner, arguments: trees.Arguments, size: int) -> None:
        self.run, self.arguments, self.size, self.given = run, arguments, size, trees.tensors(arguments)
        calls: list[AttentionCall] = []
        inputs = self.random_inputs()
        probe = SourceProbe(lambda _, call: calls.append(_sketched(call)), inputs)
        outputs = trees.tensors(run(inputs, probe))
        self.calls, self.mask_sources = calls, probe.mask_sources
        self.shapes = {path: x.shape for path, x in outputs.items()}
        self.outputs = {path: sketch(outputs.pop(path)) for path in self.shapes}
        before, after = dict(trees.leaves(self.random_inputs())), dict(trees.leaves(inputs))
        if before.keys() != after.keys() or not all(_same(before[path], after[path]) for path in before):
            raise Unshardable("writes into its arguments")
        del inputs, before, after  # the runs below make their own
        self.streams: list[trees.Path] = []  # the arguments that come out again in the same shape
        for shape in self.shapes.values():
            alike = (p for p, x in self.given.items() if x.shape == shape and x.is_floating_point())
            self.streams += itertools.islice((p for p in alike if p not in self.streams and len(shape) > 1), 1)
        if not self.streams:
            raise Unshardable("does not return a sequence of tokens in the shape that it took")
        self.dtypes = {x.dtype for x in (*self.outputs.values(), *(c.query for c in calls)) if x.is_floating_point()}
        self._check_tokens_stay_apart()
        self._check_tokens_do_not_compete()

    def random_inputs(self) -> trees.Arguments:
        """The same values each time. Making them again takes less memory than keeping them."""
        seeds = itertools.count()
        return trees.map_tensors(lambda path, x: _random_like(x, path, next(seeds)), self.arguments)

    def _check_tokens_stay_apart(self) -> None:
        if not all(x.isfinite().all() for x in self.outputs.values()):
            raise Unshardable("overflows on the trial inputs; try bfloat16")
        spreads = self._nan_spreads()
        if spreads and self.given[self.streams[0]].is_cpu:
            # At some widths, oneDNN's bfloat16 products read into the next token and multiply it by zero.
            before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
            try:
                spreads = self._nan_spreads()
            finally:
                torch.backends.mkldnn.enabled = before
        if spreads:
            raise Unshardable("mixes tokens outside scaled_dot_product_attention and diffusers' attention backends")

    def _nan_spreads(self) -> bool:
        """Make one token of each stream NaN. It reaches others by any mixing, however faint, in any dtype."""
        inputs = self.random_inputs()
        reached: list[Tensor] = []
        for path, x in trees.tensors(inputs).items():
            if path in self.streams:
                x[tuple(n // 2 for n in x.shape[:-1])] = torch.nan
        probe = AttentionProbe(lambda _, call: reached.extend(x.isnan().any(3).any(2).sum() for x in call[:3]))
        outputs = trees.tensors(self.run(inputs, probe)).values()
        return any(n > len(self.streams) for n in reached) or any(x.isnan().any(-1).sum() > 1 for x in outputs)

    def _check_tokens_do_not_compete(self) -> None:
        """Negate every other token. NaN does not spread through a ranking, as when experts pick their tokens.

        The shapes, and so the kernels, are those of the first run, which allows a much finer comparison than a shard's.
        """
        inputs = self.random_inputs()
        streams = [x for path, x in trees.tensors(inputs).items() if path in self.streams]
        for x in streams:
            x *= 1 - 2 * _every_other(x).unsqueeze(-1)
        for path, x in trees.tensors(self.run(inputs, AttentionProbe(lambda *_: None))).items():
            if any(x.shape == stream.shape for stream in streams):
                kept = ~_every_other(x)
                if not allclose(sketch(x)[kept], self.outputs[path][kept], *self.dtypes, dim=-1, margin=1 / 8):
                    raise Unshardable("lets its tokens compete outside attention, as in expert-choice routing")

    def attempt(self, streams: Splits, splits: Splits) -> Attempt:
        """Run every rank's shard, with the arguments split in this way."""
        fits = _Fits(self, streams)
        for rank in range(self.size):
            fits.shard, probe = Shard(rank, self.size), AttentionProbe(fits.match_attention)
            try:
                inputs = shard_arguments(self.random_inputs(), splits, fits.shard, {})
                inputs = trees.map_tensors(lambda path, x: x.clone() if path in splits else x, inputs)
                outputs = trees.tensors(self.run(inputs, probe))
                if probe.attentions != len(self.calls):
                    raise Unshardable("it attends less often")
                for path, full in self.outputs.items():
                    fits.match(path, "outputs", sketch(outputs.pop(path)), full, [*streams.values(), None])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a wrong split fails in whatever way the model does
                progress = rank, probe.operations + fits.matches
                return Attempt(splits, progress, failure=str(error) or type(error).__name__)
        return Attempt(splits, (self.size, 0), fits.plan(splits))


class _Fits:
    """For each tensor that is compared, the splits that have matched on every shard so far."""

    def __init__(self, full: FullRun, streams: Splits) -> None:
        self.full, self.streams = full, streams
        self.shard, self.matches = Shard(0, full.size), 0
        self.splits: dict[object, list[Split | None]] = {}
        self.masks: dict[int, list[MaskForm]] = {}

    def match(self, key: object, what: str, part: Tensor, full: Tensor, options: list[Split | None]) -> None:
        self.splits[key] = [split for split in self.splits.get(key, options) if self._is_shard(part, full, split)]
        if not self.splits[key]:
            raise Unshardable(f"its {what} differ")
        self.matches += 1

    def match_attention(self, index: int, call: AttentionCall) -> None:
        call, full = _sketched(call), self.full.calls[index]
        along_tokens = [Split(-2, layout) for layout in joined_layouts(self.streams)]
        self.match(("keys", index), "keys", call.key, full.key, [None, *along_tokens])
        self.match(("keys", index), "values", call.value, full.value, [])
        keys = self._layout("keys", index)
        try:
            self.match(("rows", index), "queries", call.query, full.query, [None] * (not keys) + [*along_tokens])
        except Unshardable:  # with all the keys and no mask on them, queries may be any tokens; the outputs check them
            if keys or (full.mask is not None and full.mask.shape[2] > 1):
                raise
        if call.kernel != full.kernel or (call.mask is None) != (full.mask is None):
            raise Unshardable("its attention depends on the number of tokens")
        if call.mask is not None and full.mask is not None:
            forms = self.masks.get(index, [*MaskForm])
            self.masks[index] = [form for form in forms if self._has_form(form, index, call.mask, full.mask)]
            if not self.masks[index]:
                raise Unshardable("its attention masks differ")

    def _has_form(self, form: MaskForm, index: int, part: Tensor, full: Tensor) -> bool:
        if form is MaskForm.FULL:
            return _same(part, full)
        keys, row = self._layout("keys", index), full[:, :, :1]
        if (full == full[..., :1]).all():  # one value would fit any form
            return False
        if form is MaskForm.ROW:
            return bool((full == row).all()) and _same(part[:, :, :1], row)
        if not keys or full.shape[3] != sum(keys):
            return False
        if form is MaskForm.KEYS:
            return bool((full == row).all()) and _same(part[:, :, :1], self.shard.take(row, Split(-1, keys)))
        if self._layout("rows", index) != keys or full.shape[2] != full.shape[3]:
            return False
        diagonal = full.diagonal(0, 2, 3)
        return _same(part.diagonal(0, 2, 3), self.shard.take(diagonal, Split(-1, keys))) and _same(
            full, diagonal.unsqueeze(3) * diagonal.unsqueeze(2)
        )

    def _is_shard(self, part: Tensor, full: Tensor, split: Split | None) -> bool:
        if split and (full.ndim < -split.dim or full.shape[split.dim] != sum(split.layout)):
            return False
        return allclose(part, self.shard.take(full, split) if split else full, *self.full.dtypes, dim=-1)

    def _layout(self, part: str, index: int) -> Layout | None:
        split = next(iter(self.splits[part, index]), None)
        return split.layout if split else None

    def plan(self, inputs: Splits) -> BlockPlan:
        attentions = [
            AttentionPlan(self._layout("rows", i), self._layout("keys", i), self.masks.get(i, [None])[0], sources)
            for i, sources in enumerate(self.full.mask_sources)
        ]
        outputs = {path: split for path in self.full.outputs if (split := self.splits[path][0])}
        calls_sdpa = any(call.kernel.backend == SDPA for call in self.full.calls)
        return BlockPlan(inputs, outputs, attentions, calls_sdpa)


def joined_layouts(streams: Splits) -> list[Layout]:
    """Each stream alone, and any of them joined in any order."""
    alone = [split.layout for split in streams.values()]
    orders = (order for n in range(len(alone)) for order in itertools.permutations(alone, n + 1))
    return list(dict.fromkeys(sum(order, ()) for order in orders))


def is_mask(x: Tensor, path: trees.Path) -> bool:
    """Whether an argument holds flags, labels or indices rather than features."""
    return not (x.is_floating_point() or x.is_complex()) or any(conventions.matches("mask", key) for key in path)


def _sketched(call: AttentionCall) -> AttentionCall:
    query, key, value = (sketch(x.flatten(2)) for x in call[:3])
    return AttentionCall(query, key, value, call.mask, call.kernel)


def _random_like(x: Tensor, path: trees.Path, seed: int) -> Tensor:
    values = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    generator = torch.Generator(x.device).manual_seed(seed)
    if not is_mask(x, path):
        return values.normal_(std=0.5, generator=generator)
    flat = values.random_(2, generator=generator).view(-1)
    flat[-1:], flat[:1] = 0, 1
    return values


def _every_other(x: Tensor) -> Tensor:
    """A chessboard over all axes but the features, whichever of them holds the tokens."""
    axes = [torch.arange(n, device=x.device) for n in x.shape[:-1]]
    return torch.stack(torch.meshgrid(axes, indexing="ij")).sum(0) % 2 == 1


def _same(a: object, b: object) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b
