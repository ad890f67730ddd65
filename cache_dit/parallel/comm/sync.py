"""Check that the ranks are making the same picture, and make an error on one rank an error on all.

Every check is one all-gather of the same size. So ranks that have drifted apart still meet, and a rank that has failed
can answer whichever check the others reach next.
"""

import functools
import operator
import time
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cache_dit import trees
from cache_dit.models import internals
from cache_dit.models.tolerance import allclose, tolerance
from cache_dit.parallel.comm.checksums import checksum, weights_checksum
from cache_dit.parallel.comm.errors import RanksLost, Unshardable
from cache_dit.parallel.comm.group import RankGroup

_Tree = TypeVar("_Tree")
_ERROR_BYTES = 1024
_GRACE = 5.0  # seconds for the other ranks to hit the same error between collectives
_ENDS_THE_PROCESS = (KeyboardInterrupt, SystemExit)  # these must not wait for the other ranks


def assert_in_sync(
    group: RankGroup,
    what: str,
    tensors: Iterable[Tensor] = (),
    weights: Iterable[Tensor] = (),
    flags: int = 0,
    exact: Iterable[object] = (),
) -> int:
    """Raise on every rank if one has failed, or unless all are doing `what` with the same values. Syncs the host.

    `tensors`, which kernels computed, may differ by rounding. `weights`, and the caller's `exact` inputs, must have the
    same bits. Returns the bitwise or of the ranks' `flags`.
    """
    tensors, weights = list(tensors), list(weights)
    described = zlib.crc32(f"{what}{[(x.shape, x.dtype) for x in tensors]}".encode())
    placement = zlib.crc32(bytes(x.is_cpu for x in weights))  # ranks that offload differently cannot be compared
    header = [flags, described, checksum(exact), checksum(tensors), placement]
    for _ in range(2):
        everyone = _exchange(group, None, [*header, weights_checksum(weights, group.checksums)])
        all_flags, settings, inputs, values, placements, digests = map(set, everyone)
        if not (other_weights := len(placements) == 1 < len(digests)):
            break
        group.checksums.clear()  # they may differ only in what was remembered
    other_values = len(settings) == 1 < len(values) and first_ranks(group, tensors, least=1e-3) is None
    group.state.error_is_shared = True
    if len(settings) > 1:
        raise ValueError(f"the ranks were given different shapes or settings; rank {dist.get_rank()} has {what:.2000}")
    if other_weights:
        raise ValueError(
            "the ranks were given different values in their weights; give each the same weights, adapters and scales"
        )
    if len(inputs) > 1 or other_values:
        raise ValueError(
            "the ranks were given different values, and would make parts of different pictures; give each the same "
            "prompt, image and seed, and broadcast inputs that each rank computes. Around a bare model, an error on "
            "one rank also puts the ranks a request apart; enable parallelism on the pipeline to prevent that"
        )
    group.state.error_is_shared = False
    return functools.reduce(operator.or_, all_flags)


def keep_in_step(group: RankGroup, place: str, flags: int = 0) -> int:
    """Foreign code may read a sharded tensor on one rank only. So with any, the ranks meet before each collective."""
    if not group.has_foreign_code:
        return 0
    return assert_in_sync(group, f"reached {place}; your own code must read the same tensors on all ranks", flags=flags)


def first_ranks(group: RankGroup, mine: _Tree, *computed_in: torch.dtype, least: float = 0) -> _Tree | None:
    """The first rank's tensors, or None unless every rank's differ from them by rounding, or by `least`, only.

    Each row is also compared by itself, since two requests may differ in one word or one small patch.
    """

    def close(x: Tensor, y: Tensor) -> bool:
        dtypes = [*computed_in, *[x.dtype] * x.is_floating_point()]
        x, y = (torch.atleast_1d(z.real).float().nan_to_num().clamp(-1e9, 1e9) for z in (x, y))  # masks hold infinities
        margin = max(1 / 2, least / tolerance(y, *dtypes))
        return allclose(x, y, *dtypes, margin=margin) and allclose(x, y, *dtypes, dim=-1, margin=2 * margin)

    with between_collectives(group):
        if len(group.all_gather(torch.tensor([checksum(trees.tensors(mine).values())])).unique()) == 1:
            return mine
        first = trees.map_tensors(lambda _, x: group.broadcast(x), mine)
        return None if group.any(not all(map(close, *(trees.tensors(x).values() for x in (mine, first))))) else first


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
            _exchange(group, error, [0] * 6)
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


def _exchange(group: RankGroup, error: BaseException | None, header: list[int]) -> list[list[int]]:
    """Each number of the header, as every rank has it. A rank with no error of its own raises another's."""
    status = 0 if error is None else 2 if isinstance(error, ValueError | Unshardable) else 1
    group.state.error_is_shared = False
    with between_collectives(group):  # a rank may be gone
        statuses, *everyone = group.all_gather(torch.tensor([status, *header])).T.tolist()
        failed = {rank: status for rank, status in enumerate(statuses) if status}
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
        store = internals.group_store(group.process_group)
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
