"""Turn one block call's attention into attention over all ranks, with the mask and the kernel that it asked for."""

import ast
import functools
import itertools
import sys
from collections.abc import Iterable
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs, all_gather_tokens, full_tensor
from cache_dit.parallel.comm.shards import Split, unexpanded
from cache_dit.parallel.context.attention import exchange as attention
from cache_dit.parallel.context.attention.intercept import AttentionCall, Interceptor, current
from cache_dit.parallel.context.attention.kernels import Kernel
from cache_dit.parallel.context.planner.compare import joined_layouts
from cache_dit.parallel.context.planner.masks import MaskGraph
from cache_dit.parallel.context.planner.plan import AttentionPlan, BlockPlan, MaskForm

# Padding masks that one model call has gathered, by what they were computed from, which is kept alive with them.
GatheredMasks = dict[object, tuple[Tensor, object]]
_METADATA = (torch.Size, torch.dtype, torch.device)
_serials, _next_serial = WeakIdKeyDictionary(), itertools.count()  # a freed tensor's `id` is soon given to another


class ShardedAttention(Interceptor):
    def __init__(
        self, group: RankGroup, plan: BlockPlan, arguments: trees.Arguments, masks: GatheredMasks | None
    ) -> None:
        self.group, self.plan, self.arguments, self.masks = group, plan, arguments, masks
        self.index = 0  # of the block's next attention

    def full_lengths(self) -> dict[int, int]:
        return {self.group.shard.length(layout): sum(layout) for layout in joined_layouts(self.plan.streams)}

    def run_submodule(self, first: int, end: int, call: Call) -> object:
        """A layer cache may skip one attention and run the next, so each submodule says which are its own."""
        self.index = first
        result = call()
        self.index = end
        return result

    def attend(self, call: AttentionCall) -> Tensor:
        self.index += 1
        if torch.compiler.is_compiling():
            *tensors, (backend, scale, options) = call  # torch 2.8 cannot trace a slice of a named tuple
            return _OPERATOR(*tensors, self.index - 1, backend, scale, repr(options) if options else "")
        return self.exchange(call, self.index - 1)

    def exchange(self, call: AttentionCall, index: int) -> Tensor:
        current.interceptor = None  # the kernel may be one that we intercept
        try:
            if index >= len(self.plan.attentions):
                raise Unshardable("attends more often than it did on trial")
            return self._exchange(call, self.plan.attentions[index]).contiguous()
        finally:
            current.interceptor = self

    def _exchange(self, call: AttentionCall, plan: AttentionPlan) -> Tensor:
        (q, k, v, mask, kernel), shard = call, self.group.shard
        rows, keys = plan[:2]
        if (rows and q.shape[1] != shard.length(rows)) or (keys and k.shape[1] != shard.length(keys)):
            raise Unshardable("attends over other tokens than it did on trial")
        seen = None
        if mask is not None and plan.mask is MaskForm.OUTER:
            seen = mask.diagonal(0, 2, 3)  # [batch, heads, tokens]
            if seen.is_floating_point():
                return self._exchange(_bias_as_feature(call, seen), plan).narrow(3, 0, q.shape[3])
            mask = seen.unsqueeze(2)
        if mask is not None:
            mask = unexpanded(self._full_mask(mask, plan), (2,))
            mask = mask.to(q.dtype) if mask.is_floating_point() else mask
            lengths = sum(rows) if rows else q.shape[1], sum(keys) if keys else k.shape[1]
            if any(n not in (1, length) for n, length in zip(mask.shape[2:], lengths, strict=True)):
                raise Unshardable("has begun to give attention a mask that covers only this rank's tokens")
        if rows and keys:
            out = attention.attend(self.group, q, k, v, mask, rows, keys, kernel)
        else:  # cross-attention: every rank has all the keys
            out = kernel(q, k, v, attention.narrowed(mask, 2, shard.held(rows)) if rows else mask)
        return out if seen is None else out.masked_fill(~seen.mT.unsqueeze(3), 0)

    def _full_mask(self, mask: Tensor, plan: AttentionPlan) -> Tensor:
        if plan.mask in (None, MaskForm.FULL):
            return mask
        tensors, mask = trees.tensors(self.arguments), mask[:, :, :1]
        if plan.mask is MaskForm.ROW:
            return mask
        if isinstance(plan.mask, MaskGraph):
            return plan.mask(lambda path: full_tensor(tensors[path]))
        assert plan.keys
        if mask.shape[3] != self.group.shard.length(plan.keys):
            raise Unshardable("gives attention another kind of mask than it did on trial")
        if self.masks is None or plan.mask_sources is None:
            return all_gather_tokens(self.group, mask, Split(-1, plan.keys))
        sources = [tensors[path] for path in plan.mask_sources]
        if (key := (id(plan), *map(id, sources))) not in self.masks:
            self.masks[key] = all_gather_tokens(self.group, mask, Split(-1, plan.keys)), (plan, sources)
        return self.masks[key][0]


def _bias_as_feature(call: AttentionCall, flags: Tensor) -> AttentionCall:
    """A bias of flags[query] * flags[key] is one more feature of queries and keys. Kernels want eight at a time."""
    q, k, v, _, kernel = call
    scale = q.shape[3] ** -0.5 if kernel.scale is None else kernel.scale
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    extra = F.pad(flags.mT.unsqueeze(3).to(q.dtype), (0, 7)).expand(*q.shape[:3], 8)
    q, k, v = torch.cat([q, extra / scale], 3), torch.cat([k, extra], 3), F.pad(v, (0, 8))
    return AttentionCall(q, k, v, None, kernel._replace(scale=scale))


class TracedAttention(ShardedAttention):
    """For custom code, also records what it computes: a new trace calls for a new trial.

    The trace has each torch function with its scalars, and the identity and version of any tensor from outside the
    block. Of a compiled graph it has only the number of functions, the numbers that they are given by position, and
    the shape of each mask.
    """

    def __init__(self, group: RankGroup, plan: BlockPlan, arguments: trees.Arguments, local: trees.Arguments) -> None:
        super().__init__(group, plan, arguments, None)
        self.trace: list[object] = []
        self.masks_given: list[torch.Size | None] = []
        self.compiled_functions = 0
        self.compiled_numbers: list[float] = []  # apart: torch 2.8 guards this list, and calls `run` while it does
        self.own = set(map(id, trees.tensors(local).values()))

    def digest(self, switches: int) -> int | None:
        """None if a cache skipped the block. The `switches` count because code may act at the full length only."""
        ran = self.trace or self.compiled_functions
        seen = (*self.trace, *self.compiled_numbers, *self.masks_given, self.compiled_functions, switches)
        return hash(seen) if ran else None

    def exchange(self, call: AttentionCall, index: int) -> Tensor:
        self.masks_given.append(None if call.mask is None else call.mask.shape)
        out = super().exchange(call, index)
        self.own.add(id(out))
        return out

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self.compiled_functions += 1
            self.compiled_numbers += [x for x in args if isinstance(x, (int, float))]
            return result
        if isinstance(result, _METADATA):  # a third of all calls; what is done with it shows in the trace
            return result
        if _is_model_code(sys._getframe(2)):
            self.trace.append(func)
            self._record((*args, *kwargs.values()) if kwargs else args)
        if isinstance(result, (tuple, list)):
            self.own.update(map(id, result))
        else:
            self.own.add(id(result))
        return result

    def _record(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, (int, float, str)):
                self.trace.append(value)
            elif isinstance(value, Tensor):
                if id(value) not in self.own:
                    self.trace.append(_identity(value))
            elif isinstance(value, (tuple, list)):
                self._record(value)
            elif isinstance(value, slice):
                self._record((value.start, value.stop, value.step))


def _identity(x: Tensor) -> object:
    """A value that changes when `x` is replaced or written to. Weights are not told apart: like blocks share traces."""
    if isinstance(x, torch.nn.Parameter):
        return x.is_inference() or x._version
    if x not in _serials:
        _serials[x] = next(_next_serial)
    if not x.is_inference():
        return _serials[x], x._version
    quantised = type(x) is not Tensor or (x.is_floating_point() and x.element_size() == 1)
    return _serials[x], quantised or repr(x.sum().item())  # it has no version counter, so this costs a host sync


def _is_model_code(frame: FrameType | None) -> bool:
    """Whether the model called a torch function, rather than a cache or an offloading hook around it."""
    while frame and (verdict := _verdict(frame.f_globals.get("__name__", ""))) is None:
        frame = frame.f_back
    return not frame or bool(verdict)


@functools.cache
def _verdict(module: str) -> bool | None:
    if module.startswith(("cache_dit.", "accelerate.", "diffusers.hooks.", "torch.distributed.")):
        return False
    return None if module.startswith("torch.") and not module.startswith("torch.nn.modules.") else True


def _operator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, index: int, backend: str, scale: float | None, options: str
) -> Tensor:
    """What a compiled block calls. It is opaque to the compiler, so the plan and the collectives stay outside."""
    running = current.interceptor
    if not isinstance(running, ShardedAttention) or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise Unshardable("attends inside a CUDA graph")
    call = AttentionCall(q, k, v, mask, Kernel(backend, scale, ast.literal_eval(options) if options else {}))
    pinned = running.plan.attentions[index].sdpa_kernels if index < len(running.plan.attentions) else None
    if not pinned:
        return running.exchange(call, index)
    with sdpa_kernel(pinned):  # a processor's own context does not survive compilation
        return running.exchange(call, index)


_LIBRARY = torch.library.Library("cache_dit", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, int index, str backend, float? scale, str options)"
    " -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
_LIBRARY.impl("attention", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("cache_dit::attention", lambda q, *_: q.new_empty(q.shape), lib=_LIBRARY)
_OPERATOR = torch.ops.cache_dit.attention.default
