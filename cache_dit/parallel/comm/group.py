"""The ranks that share one generation: finding them and their devices, and the collectives between them."""

import atexit
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit.models import internals
from cache_dit.parallel.comm.shards import Shard


def find_group(mesh: DeviceMesh | None, group: ProcessGroup | None) -> ProcessGroup | None:
    """The caller's ranks, or else all of them. None in a process that runs alone."""
    if mesh is not None and group is not None:
        raise ValueError("give either mesh or group, not both")
    if mesh is not None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
        axes = tuple(name for name in mesh.mesh_dim_names or () if name in ("ring", "ulysses"))
        if mesh.ndim > 1 and not axes:
            raise ValueError(
                f"mesh has {mesh.ndim} axes and none named 'ring' or 'ulysses'; pass one, as in mesh['cp']"
            )
        return internals.flat_group(mesh[axes] if axes else mesh)
    if group is not None:
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank belongs to; got {group!r}")
        return group
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        if torch.cuda.is_available():  # never destroyed: on NCCL that blocks while a peer waits in a collective
            alone = torch.cuda.device_count() == 1  # as when Slurm shows each rank only its own GPU
            torch.cuda.set_device(0 if alone else int(os.environ.get("LOCAL_RANK", "0")))
            dist.init_process_group("nccl")
        else:
            dist.init_process_group("gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.group.WORLD if dist.is_initialized() else None


def select_device(group: ProcessGroup, models: Iterable[Module]) -> None:
    """Make this rank's GPU the current one: the one that the caller chose in any way, or else that of `LOCAL_RANK`."""
    if _device_type(group) != "cuda":
        return
    if group.bound_device_id is not None:
        torch.cuda.set_device(group.bound_device_id.index)
    elif not torch.cuda.current_device():  # 0 is also what a thread has that never chose
        own = int(os.environ.get("LOCAL_RANK", dist.get_rank())) % torch.cuda.device_count()
        torch.cuda.set_device(next((w.device.index for m in models for w in m.parameters() if w.is_cuda), own))


def _device_type(group: ProcessGroup) -> str:
    """Where the group's messages must lie. gloo sends only from the host, so it gets a copy of a GPU's tensors."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((device for device, backend in backends.items() if backend != "gloo"), "cpu")


def pick_ulysses_size(ranks: Sequence[int], ranks_per_node: int, heads: int) -> int:
    """Ulysses sends less than ring, so it gets as many ranks as share a node and spread the heads about evenly."""
    nodes = [rank // ranks_per_node for rank in ranks]
    together = math.gcd(*map(nodes.count, nodes))
    return max(n for n in range(1, together + 1) if together % n == 0 and -heads % n <= 0.15 * heads)


@dataclass
class GroupState:
    """What all users of one process group have in common."""

    lock: threading.RLock = field(default_factory=threading.RLock)  # two threads' collectives would be mixed up
    collectives: int = 0  # how many this rank has started
    error_is_shared: bool = False  # every rank is raising, so no outer scope needs to tell them
    lost: str | None = None  # why the ranks can no longer meet
    half: ProcessGroup | None = None  # this rank's, under guidance parallelism


_states: weakref.WeakKeyDictionary[ProcessGroup, GroupState] = weakref.WeakKeyDictionary()


class RankGroup:
    """The ranks of any process group, in rows of `ulysses_size`. Ulysses runs along a row, and ring down a column.

    Both use the process group itself, so there are no subgroups to make or free, and its timeout covers everything.
    """

    def __init__(self, process_group: ProcessGroup, ulysses_size: int = 1) -> None:
        self.process_group, self.state = process_group, _states.setdefault(process_group, GroupState())
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.shard = Shard(self.rank, self.size)
        self.rows = [range(start, start + ulysses_size) for start in range(0, self.size, ulysses_size)]
        self.row, self.column = divmod(self.rank, ulysses_size)
        kind = _device_type(process_group)
        self.device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        self.gathers = self.writes = 0  # of, and into, any ShardedTensor
        self.has_foreign_code = False  # on any rank, at the model's last call; see `sync.keep_in_step`
        self.checksums: dict[int, tuple[int, int]] = {}  # of the weights compared so far; see `weights_checksum`

    def subgroup(self, ranks: slice = slice(None), backend: str | None = None) -> ProcessGroup:
        """A new process group with this one's timeout, and by default its backend. Every rank calls it."""
        members = dist.get_process_group_ranks(self.process_group)
        backend = backend or dist.get_backend(self.process_group)
        timeout = internals.group_timeout(self.process_group, self.device)
        is_replica = self.size < dist.get_world_size()
        return dist.new_group(members[ranks], timeout, backend, use_local_synchronization=is_replica)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads off the group, and make this rank's GPU current, which CUDA sets for each thread."""
        with self.state.lock, torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            yield

    def all_to_all(self, x: Tensor, ranks: range, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send consecutive slices of `x`, of lengths `sent` along dim 0, to `ranks`. Returns theirs, concatenated.

        Every rank of the group calls it at once, each with the range that it belongs to.
        """
        before, after = [0] * ranks.start, [0] * (self.size - ranks.stop)
        device, x = x.device, x.contiguous()
        x = x if device == self.device else x.to(self.device)
        out = x.new_empty((sum(received), *x.shape[1:]))
        self.state.collectives += 1
        dist.all_to_all_single(out, x, [*before, *received, *after], [*before, *sent, *after], self.process_group)
        return out if device == self.device else out.to(device)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked. The shapes must be equal."""
        return self.start_all_gather(x)()

    def start_all_gather(self, x: Tensor) -> Callable[[], Tensor]:
        """The result waits for what `all_gather` returns."""
        out, device = x.new_empty((self.size, *x.shape), device=self.device), x.device
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name
        self.state.collectives += 1
        transfer = gather(out.view(-1), x.to(self.device).contiguous().view(-1), self.process_group, async_op=True)
        return lambda: (transfer.wait(), out.to(device))[1]

    def ring_send_recv(self, chunk: Tensor, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """Start sending `chunk` to the next rank of the ring. The result waits for the previous rank's, of `shape`."""
        after, before = (self.rows[(self.row + step) % len(self.rows)][self.column] for step in (1, -1))
        arriving, device, group = chunk.new_empty(shape, device=self.device), chunk.device, self.process_group
        operations = [
            dist.P2POp(dist.isend, chunk.to(self.device), dist.get_global_rank(group, after), group),
            dist.P2POp(dist.irecv, arriving, dist.get_global_rank(group, before), group),
        ]
        self.state.collectives += 1
        transfers = dist.batch_isend_irecv(operations)

        def wait() -> Tensor:
            while transfers:
                transfers.pop().wait()
            operations.clear()  # frees the chunk that was sent
            return arriving.to(device)

        return wait

    def any(self, mine: bool) -> bool:
        return bool(self.all_gather(torch.tensor([int(mine)])).any())

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's `x`, in a new tensor. The shapes must be equal."""
        out = torch.empty(x.shape, dtype=x.dtype, device=self.device).copy_(x.detach())
        first = dist.get_global_rank(self.process_group, 0)
        dist.broadcast(out.view(-1).view(torch.uint8), first, self.process_group)  # not every dtype can be sent
        return out.to(x.device)

    def broadcast_rng_state(self) -> None:
        """Continue from the first rank's global random state, so that an unseeded call draws the same noise."""
        for owner in (torch, torch.cuda) if torch.cuda.is_available() else (torch,):
            owner.set_rng_state(self.broadcast(owner.get_rng_state()))
