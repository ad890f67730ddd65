"""Small summaries of values, which ranks compare in place of the values themselves."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from cache_dit.models import internals
from cache_dit.models.weights import is_shard, parts
from cache_dit.parallel.comm.shards import unexpanded

_CHUNK = 2**18  # words
_SAMPLED_BYTES = 2**25


def checksum(values: Iterable[object]) -> int:
    """A hash of the bits of these tensors, arrays, pictures and generators, and of their order. Syncs the host."""
    total = 0
    for value in values:
        if isinstance(value, torch.Generator) and value is not torch.default_generator:  # that one is broadcast
            value = value.get_state()
        if isinstance(value, Tensor) and value.numel():
            x = unexpanded(value.as_subclass(Tensor).detach(), range(value.ndim)).contiguous().view(-1)
            data = x.as_strided(x.shape, (1,)).view(torch.uint8)  # one number may have any stride
            data = data if data.is_cpu or len(data) <= 4 * _CHUNK else _keyed_sums(data)
            total = zlib.crc32(data.cpu().numpy().data, total)
        elif isinstance(value, np.ndarray | Image):
            total = zlib.crc32(value.tobytes(), total)
    return total


def weights_checksum(weights: list[Tensor], known: dict[int, tuple[int, int]]) -> int:
    """The `checksum` of gigabytes, at every request. A weight is read only if it was written since it became `known`.

    torch does not count writes through `.data`, as in fusing a LoRA, so an even sample of them all is read each time.
    """
    plain = [x for weight in weights for x in parts(weight) if not is_shard(x)]  # each rank has other shards
    stride, samples = sum(x.nbytes for x in plain) // _SAMPLED_BYTES | 1, defaultdict(list)
    for x in plain:
        if known.get(id(x), (None,))[0] != (writes := internals.write_count(x)):
            known[id(x)] = writes, checksum([x])
        samples[x.device, x.dtype].append(x.as_subclass(Tensor).reshape(-1)[::stride])
    joined = (x for found in samples.values() for x in (found if found[0].is_cpu else [torch.cat(found)]))  # one sync
    return checksum([np.array([known[id(x)][1] for x in plain]), *joined])


def _keyed_sums(data: Tensor) -> Tensor:
    """Shrink bytes on a GPU to sums of 32-bit words times random 64-bit keys. The chance of a collision is 2 ** -32."""
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    return torch.stack([(x * _keys(x.device)[: len(x)]).sum() for x in data.view(torch.int32).split(_CHUNK)])


@functools.cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_CHUNK,), generator=generator, device="cpu").to(device)
