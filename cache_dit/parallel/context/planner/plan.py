"""How one kind of block runs on shards."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torch import Tensor

from cache_dit import trees
from cache_dit.models import internals
from cache_dit.parallel.comm.sharded_tensor import ShardedTensor, full_tensor, local_shard
from cache_dit.parallel.comm.shards import Layout, Shard, Split

Splits = dict[trees.Path, Split]
# Shards that took a copy to make, such as of a rotary table that every block gets. Each keeps its source alive.
Tables = dict[object, tuple[Tensor, Tensor]]


class MaskForm(Enum):
    """How the mask that a block passes to attention on a shard relates to the full one."""

    FULL = "is the full mask"
    ROW = "is the full padding mask over the keys, repeated for each query"
    KEYS = "is this rank's shard of such a mask"
    OUTER = "is the outer product of this rank's shard of a padding mask with itself"


class AttentionPlan(NamedTuple):
    """One attention call of a block. A layout of None means that every rank has all those tokens."""

    rows: Layout | None
    keys: Layout | None
    mask: MaskForm | None
    mask_sources: tuple[trees.Path, ...] | None = None  # the arguments that it is computed from, if nothing else is


@dataclass
class BlockPlan:
    inputs: Splits
    outputs: Splits
    attentions: list[AttentionPlan]
    calls_sdpa: bool  # directly, rather than through one of diffusers' backends

    def summary(self) -> str:
        """What the ranks must agree on, because it decides their collectives."""
        masks = [each.mask if each.mask in (MaskForm.KEYS, MaskForm.OUTER) else None for each in self.attentions]
        return str((sorted(map(str, self.inputs.items())), self.outputs, [each[:2] for each in self.attentions], masks))


def shard_arguments(arguments: trees.Arguments, splits: Splits, shard: Shard, tables: Tables) -> trees.Arguments:
    """The arguments as one rank gives them to the block."""

    def sharded(path: trees.Path, x: Tensor) -> Tensor:
        split = splits.get(path)
        if split is None:
            return full_tensor(x)
        if len(split.layout) == 1 or type(x) is ShardedTensor or x.is_inference():
            return local_shard(x, split, shard)
        if (key := (id(x), internals.write_count(x), split)) not in tables:
            tables[key] = shard.take(x, split), x
        return tables[key][0]

    local = {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            value = sharded((name,), value)
        elif type(value) is int and (name,) in splits:  # counts the tokens at the sequence's start or end
            end, layout, _ = splits[name,]
            low, high = (sum(layout) - value, sum(layout)) if end else (0, value)
            value = sum(max(0, min(start + n, high) - max(start, low)) for start, n in shard.held(layout))
        elif value is not None:
            value = trees.map_tensors(sharded, value, (name,))
        local[name] = value
    return local
