"""Check that the ranks are making the same picture, and make an error on one rank an error on all.

Every check is one all-gather of the same size. So ranks that have drifted apart still meet, and a rank that has failed
can answer whichever check the others reach next.
"""

import time
import traceback
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from torch import Tensor

from cache_dit.parallel.comm.errors import RanksLost, Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.shards import unexpanded

_CHECKSUMS = 8  # tensors compared separately; any more are added onto these
_ERROR_BYTES = 1024
_GRACE = 5.0  # seconds for the other ranks to hit the same error between collectives
_ENDS_THE_PROCESS = (KeyboardInterrupt, SystemExit)  # these must not wait for the other ranks


def assert_in_sync(
    group: RankGroup, what: str, tensors: Iterable[Tensor] = (), weights: Iterable[Tensor] = (), flags: int = 0
) -> int:
    """Raise on every rank if one has failed, or unless all are doing `what` with the same values. Syncs the host.

    `tensors` may differ by rounding. Samples of `weights` must be equal. Returns the bitwise or of the ranks' `flags`.
    """
    checksums = torch.zeros(_CHECKSUMS, 5, device=group.device)
    for index, tensor in enumerate(tensors):
        checksums[index % _CHECKSUMS].add_(_checksum(tensor).to(group.device))
    everyone = _exchange(group, None, [flags, zlib.crc32(what.encode()), *_digest(weights)], checksums)
    all_flags, settings, placements, digests = everyone[:, 1:5].long().T.tolist()
    sums, slack = everyone[:, 5:].unflatten(1, (_CHECKSUMS, 5)).split(4, dim=2)
    group.state.error_is_shared = True
    if len(set(settings)) > 1:
        raise ValueError(f"the ranks were given different shapes or settings; rank {dist.get_rank()} has {what:.2000}")
    if (len(set(placements)) == 1 and len(set(digests)) > 1) or ((sums - sums[0]).abs() > slack[0]).any():
        raise ValueError(
            "the ranks were given different values, and would make parts of different pictures; "
            "give each the same weights, adapters, prompt, image and seed. Around a bare model, an error on one rank "
            "also puts the ranks a request apart; enable parallelism on the pipeline to prevent that"
        )
    group.state.error_is_shared = False
    for theirs in all_flags:
        flags |= theirs
    return flags


@contextmanager
def report_errors(group: RankGroup) -> Iterator[None]:
    """An error in here is raised on the other ranks too, by their next `assert_in_sync`. All then stay usable.

    So that next collective must be an `assert_in_sync` on this group. Scopes may nest; an error is sent once.
    """
    if group.state.lost:
        raise RanksLost(group.state.lost)
    group.state.error_is_shared = False
    try:
        yield
    except _ENDS_THE_PROCESS:
        raise
    except BaseException as error:  # a cancelled request is not an `Exception`
        if not group.state.error_is_shared and not group.state.lost and not isinstance(error, RanksLost):
            _exchange(group, error, [0] * 4, torch.zeros(_CHECKSUMS, 5, device=group.device))
        raise


@contextmanager
def between_collectives(group: RankGroup) -> Iterator[None]:
    """For code that makes collectives of other sizes, which a rank that has failed cannot answer.

    An error that every rank hits at the same place is raised as it is. Any other becomes `RanksLost`: here after a few
    seconds, and on a rank that waits in a collective when the process group's timeout ends that.
    """
    try:
        yield
    except _ENDS_THE_PROCESS:
        raise
    except BaseException as error:
        if group.state.error_is_shared or group.state.lost or isinstance(error, RanksLost):
            raise
        failures = _post_failure(group, error)
        if len(failures) == group.size and len({failure[:2] for failure in failures}) == 1:
            group.state.error_is_shared = True
            raise
        rank, text = min(failures, key=lambda failure: failure[0])[2:]  # the others failed by waiting for it
        group.state.lost = (
            f"rank {rank} failed between collectives, so the ranks cannot meet again; restart the job. It raised {text}"
        )
        raise RanksLost(group.state.lost) from error


def _exchange(group: RankGroup, error: BaseException | None, header: list[int], checksums: Tensor) -> Tensor:
    """Every rank's status, header and checksums, on the host. A rank with no error of its own raises another's."""
    status = 0 if error is None else 2 if isinstance(error, ValueError | Unshardable) else 1
    mine = torch.cat([torch.tensor([status, *header], dtype=torch.float64).to(group.device), checksums.flatten()])
    group.state.error_is_shared = False
    with between_collectives(group):  # a rank may be gone
        everyone = group.all_gather(mine).cpu()
        failed = {rank: status for rank, status in enumerate(everyone[:, 0].tolist()) if status}
        if not failed:
            return everyone
        text = _error_text(error).encode()[:_ERROR_BYTES].ljust(_ERROR_BYTES)
        texts = group.all_gather(torch.tensor(list(text), dtype=torch.uint8)).tolist()
    group.state.error_is_shared = True
    if error is None:
        rank = min(failed)
        raise (ValueError if failed[rank] == 2 else RuntimeError)(
            f"rank {dist.get_global_rank(group.process_group, rank)} failed, so this call ends on every rank. "
            f"It raised {bytes(texts[rank]).decode(errors='ignore').strip()}"
        )
    return everyone


def _post_failure(group: RankGroup, error: BaseException) -> list[tuple[int, str, int, str]]:
    """Tell of an error through the group's store. Returns (collectives so far, place, rank, text) of each that did."""
    place = f"{type(error).__name__} at {[line for _, line in traceback.walk_tb(error.__traceback__)][-1]}"
    failures = {group.rank: (group.state.collectives, place, dist.get_rank(), _error_text(error))}
    with suppress(RuntimeError):  # the store may have gone with its rank
        store = dist.distributed_c10d._get_process_group_store(group.process_group)
        incident = store.add(f"cache_dit/failures/{group.rank}", 1)
        keys = [f"cache_dit/failure/{incident}/{rank}" for rank in range(group.size)]
        store.set(keys[group.rank], "\n".join(map(str, failures[group.rank])))
        deadline = time.monotonic() + _GRACE
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.02)
        for rank, key in enumerate(keys):
            if store.check([key]):
                count, place, global_rank, text = store.get(key).decode().split("\n", 3)
                failures[rank] = int(count), place, int(global_rank), text
    return list(failures.values())


def _error_text(error: BaseException | None) -> str:
    if isinstance(error, Unshardable):
        return f"ValueError: the model cannot be sharded: it {error}"
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode()


def _checksum(tensor: Tensor) -> Tensor:
    """The sums of a tensor's four quarters, and how far rounding in whatever made it could move them."""
    tensor = unexpanded(tensor, range(tensor.ndim))
    flat = (tensor.real if tensor.is_complex() else tensor).flatten().float()
    rounding = 2e-2 if tensor.is_floating_point() and tensor.element_size() < 4 else 1e-3
    return torch.stack([*(part.sum() for part in flat.tensor_split(4)), rounding * flat.norm()])


def _digest(weights: Iterable[Tensor]) -> tuple[int, int]:
    """Hashes of where the weights lie, and of 16 values of each. Ranks that offload differently cannot be compared."""
    samples = defaultdict(list)
    for weight in weights:
        samples[weight.device, weight.dtype].append(weight.detach().flatten()[:: weight.numel() // 16 + 1])
    placement = str([(device.type, dtype, len(found)) for (device, dtype), found in samples.items()])
    values = b"".join(torch.cat(found).cpu().view(torch.uint8).numpy().tobytes() for found in samples.values())
    return zlib.crc32(placement.encode()), zlib.crc32(values)
