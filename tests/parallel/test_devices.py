"""Which GPU a rank takes, with CUDA's device calls replaced, since no GPU is needed to choose one."""

import atexit
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.testing._internal.distributed.fake_pg import FakeStore

from cache_dit.parallel.comm import group as groups
from cache_dit.parallel.context.attention import exchange as attention
from cache_dit.parallel.context.attention.kernels import Kernel


@pytest.fixture
def cuda(monkeypatch):
    """Rank 2 of a fake group of four that passes for NCCL. Returns what holds the current device."""
    state = types.SimpleNamespace(index=0)

    @contextmanager
    def device(chosen):
        before, state.index = state.index, chosen.index
        yield
        state.index = before

    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "index", index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.index)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setenv("LOCAL_RANK", "2")
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    yield state
    dist.destroy_process_group()


def model_on(device):
    weight = types.SimpleNamespace(device=torch.device(device), is_cuda=device != "cpu")
    return types.SimpleNamespace(parameters=lambda: [weight])


@pytest.mark.parametrize(("current", "weights", "expected"), [(0, "cpu", 2), (3, "cpu", 3), (0, "cuda:1", 1)])
def test_a_rank_of_the_users_group_gets_its_own_gpu_in_every_thread(cuda, current, weights, expected):
    cuda.index = current
    groups.select_device(dist.group.WORLD, [model_on(weights)])
    group = groups.RankGroup(dist.group.WORLD)
    assert group.device == torch.device("cuda", expected) and cuda.index == expected

    def worker():
        cuda.index = 0  # as in any new thread
        with group.exclusive():
            return cuda.index

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(worker).result() == expected


@pytest.mark.parametrize("ulysses_size", [4, 2, 1])
def test_the_exchange_stays_on_the_ranks_gpu(cuda, monkeypatch, ulysses_size):
    """Fake tensors raise wherever two devices meet, or a value is read on the host."""
    with FakeTensorMode():
        try:
            torch.empty(2, device="cuda:0")[0]
        except RuntimeError:
            pytest.skip("to index even a fake CUDA tensor, torch needs a CUDA build, and in older releases a driver")
    sent = []
    monkeypatch.setattr(dist, "all_to_all_single", lambda out, x, *_: sent.extend([out, x]))
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda operations: sent.extend(op.tensor for op in operations) or [])
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *args, **kwargs: int(SDPBackend.CUDNN_ATTENTION))
    monkeypatch.setattr(attention, "_sorting", attention._sorting.__wrapped__)
    monkeypatch.setattr("cache_dit.parallel.context.attention.kernels._lse_form", lambda *_: ("bhq", 1))
    group, layout = groups.RankGroup(dist.group.WORLD, ulysses_size), (7, 13)
    with FakeTensorMode():
        q = torch.empty(2, group.shard.length(layout), 6, 16, dtype=torch.bfloat16, device="cuda:0")
        mask = torch.empty(2, 1, 1, sum(layout), dtype=torch.bool, device="cuda:0")
        out = attention.attend(group, q, q, q, mask, layout, layout, Kernel())
    assert (out.shape, out.dtype) == (q.shape, q.dtype) and {x.device for x in (*sent, out)} == {q.device} and sent


def test_nccl_is_not_destroyed_at_exit(monkeypatch):
    """That would block for as long as a peer waits in a collective."""
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for owner, name in ((torch.cuda, "set_device"), (dist, "init_process_group"), (atexit, "register")):
        monkeypatch.setattr(owner, name, calls.append)
    groups.find_group(None, None)
    assert calls == [1, "nccl"]
