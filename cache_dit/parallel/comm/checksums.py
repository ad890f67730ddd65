"""Small summaries of values, which ranks compare in place of the values themselves."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_dit.models import internals
from cache_dit.parallel.comm.shards import unexpanded

SKETCH_SIZE = 61  # a prime, so that no axis of a tensor lines up with it
_CHUNK = 2**18  # words
_SAMPLED_BYTES = 2**25


def checksum(values: Iterable[object]) -> int:
    """A hash of the bits of these tensors, arrays, pictures and generators, and of their order. Syncs the host."""
    total = 0
    for value in values:
        if isinstance(value, torch.Generator) and value is not torch.default_generator:  # that one is broadcast
            value = value.get_state()
        if isinstance(value, Tensor) and value.numel():
            # A sum of 32-bit words times random 64-bit keys: two tensors collide with a chance of about 2 ** -32.
            data = unexpanded(value.detach(), range(value.ndim)).reshape(-1).contiguous().view(torch.uint8)
            data = F.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
            words, keys = (data.clone() if data.storage_offset() % 4 else data).view(torch.int32), _keys(data.device)
            value = torch.stack([(chunk * keys[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]).cpu().numpy()
        if hasattr(value, "tobytes"):
            total = zlib.crc32(value.tobytes(), total)
    return total


def weights_checksum(weights: list[Tensor], known: dict[int, tuple[int, int]]) -> int:
    """The `checksum` of gigabytes, at every request. A weight is read only if it was written since it became `known`.

    torch does not count writes through `.data`, as in fusing a LoRA, so an even sample of them all is read each time.
    """
    sums, samples = [], defaultdict(list)
    plain = [[x for x in parts(weight) if type(x) is Tensor] for weight in weights]  # each rank has other shards
    stride = sum(x.nbytes for found in plain for x in found) // _SAMPLED_BYTES | 1
    for weight, found in zip(weights, plain, strict=True):
        writes = sum(map(internals.write_count, found))
        if known.get(id(weight), (None,))[0] != writes:
            known[id(weight)] = writes, checksum(found)
        sums.append(known[id(weight)][1])
        for x in found:
            samples[x.device, x.dtype].append(x.reshape(-1)[::stride])
    return checksum([torch.tensor(sums, device="cpu"), *map(torch.cat, samples.values())])


def sketch(x: Tensor) -> Tensor:
    """A few sums with random signs. Two tensors' sketches are about as far apart as the tensors are."""
    x = unexpanded(x.detach(), range(x.ndim))
    flat = (x.real if x.is_complex() else x).flatten().float().clamp(-1e9, 1e9)  # masks hold infinities
    rows = F.pad(flat, (0, SKETCH_SIZE - len(flat) % SKETCH_SIZE)).view(-1, SKETCH_SIZE)
    signs = _signs(len(rows) + SKETCH_SIZE, x.device)  # products of two give each number a sign of its own
    return rows.mul_(signs[: len(rows), None]).mul_(signs[1:].unfold(0, SKETCH_SIZE, 1)).sum(0)


def map_parts(change: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    """`change(weight)`, or a quantised weight rebuilt with `change` applied to its integers, scales and so on."""
    if not _has_parts(weight):
        return change(weight)
    names, context = weight.__tensor_flatten__()  # type: ignore[attr-defined]
    changed = {name: map_parts(change, getattr(weight, name)) for name in names}
    return weight.__tensor_unflatten__(changed, context, weight.shape, weight.stride())  # type: ignore[attr-defined]


def parts(weight: Tensor) -> list[Tensor]:
    """The tensors that `map_parts` would change. A parameter of any class counts as a plain tensor."""
    if _has_parts(weight):
        return [x for name in weight.__tensor_flatten__()[0] for x in parts(getattr(weight, name))]  # type: ignore[attr-defined]
    return [weight.as_subclass(Tensor) if issubclass(type(weight), torch.nn.Parameter) else weight]


def _has_parts(weight: Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and not hasattr(weight, "placements")  # a DTensor is one part


@functools.cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_CHUNK,), generator=generator, device="cpu").to(device)


@functools.lru_cache(32)
def _signs(count: int, device: torch.device) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0), device="cpu").sign().to(device)
