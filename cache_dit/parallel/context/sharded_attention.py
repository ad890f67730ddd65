"""Turn one block call's attention into attention over all ranks, with the mask and the kernel that it asked for."""

import ast

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import ShardedTensor, fetch
from cache_dit.parallel.comm.shards import Split
from cache_dit.parallel.context.attention import exchange
from cache_dit.parallel.context.attention.intercept import AttentionCall, Interceptor, current, intercepted_by
from cache_dit.parallel.context.attention.kernels import Kernel
from cache_dit.parallel.context.planner.plan import AttentionPlan, BlockPlan, MaskForm

# Padding masks that one model call has gathered, by what they were computed from, which is kept alive with them.
GatheredMasks = dict[object, tuple[Tensor, object]]


class ShardedAttention(Interceptor):
    def __init__(self, group: RankGroup, plan: BlockPlan, arguments: trees.Arguments, masks: GatheredMasks) -> None:
        self.group, self.plan, self.arguments, self.masks = group, plan, arguments, masks
        self.index = 0  # of the block's next attention

    def attend(self, call: AttentionCall) -> Tensor:
        self.index += 1
        if torch.compiler.is_compiling():
            *tensors, (backend, scale, options) = call  # torch 2.8 cannot trace a slice of a named tuple
            return _OPERATOR(*tensors, self.index - 1, backend, scale, repr(options) if options else "")
        return self.exchange(call, self.index - 1)

    def exchange(self, call: AttentionCall, index: int) -> Tensor:
        with intercepted_by(None):  # the kernel may be one that we intercept
            if index >= len(self.plan.attentions):
                raise Unshardable("attends more often than it did on trial")
            return self._exchange(call, self.plan.attentions[index]).contiguous()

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
        mask = None if mask is None else self._full_mask(mask, plan)
        out = exchange.attend(self.group, q, k, v, mask, rows, keys, kernel)
        return out if seen is None else out.masked_fill(~seen.mT.unsqueeze(3), 0)

    def _full_mask(self, mask: Tensor, plan: AttentionPlan) -> Tensor:
        if plan.mask in (None, MaskForm.FULL):
            return mask
        if plan.mask is MaskForm.ROW:
            return mask[:, :, :1]
        assert plan.keys
        tensors = trees.tensors(self.arguments)
        sources = [tensors[path] for path in plan.mask_sources or ()]
        if (key := (id(plan), *map(id, sources))) in self.masks:
            return self.masks[key][0]
        shard = ShardedTensor(mask[:, :, :1], Split(-1, plan.keys), self.group)
        full = torch.cat(fetch(shard, [(0, sum(plan.keys))] * self.group.size), 3)
        if plan.mask_sources is not None:
            self.masks[key] = full, (plan, sources)
        return full


def _bias_as_feature(call: AttentionCall, flags: Tensor) -> AttentionCall:
    """A bias of flags[query] * flags[key] is one more feature of queries and keys. Kernels want eight at a time."""
    q, k, v, _, kernel = call
    scale = q.shape[3] ** -0.5 if kernel.scale is None else kernel.scale
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    extra = F.pad(flags.mT.unsqueeze(3).to(q.dtype), (0, 7)).expand(*q.shape[:3], 8)
    q, k, v = torch.cat([q, extra / scale], 3), torch.cat([k, extra], 3), F.pad(v, (0, 8))
    return AttentionCall(q, k, v, None, kernel._replace(scale=scale))


def _operator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, index: int, backend: str, scale: float | None, options: str
) -> Tensor:
    """What a compiled block calls. It is opaque to the compiler, so the plan and the collectives stay outside."""
    running = current.interceptor
    if not isinstance(running, ShardedAttention) or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise Unshardable("attends inside a CUDA graph")
    kernel = Kernel(backend, scale, ast.literal_eval(options) if options else {})
    return running.exchange(AttentionCall(q, k, v, mask, kernel), index)


_LIBRARY = torch.library.Library("cache_dit", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, int index, str backend, float? scale, str options)"
    " -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
_LIBRARY.impl("attention", _operator, "CompositeExplicitAutograd")
torch.library.register_fake("cache_dit::attention", lambda q, *_: q.new_empty(q.shape), lib=_LIBRARY)
_OPERATOR = torch.ops.cache_dit.attention.default
