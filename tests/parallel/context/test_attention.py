"""Attention across ranks against torch's own, and what it sends."""

import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from benchmarks.launch import LAYOUTS, on_ranks
from cache_dit import parallel
from cache_dit.parallel.comm.group import RankGroup, pick_ulysses_size
from cache_dit.parallel.context.attention import exchange as attention
from cache_dit.parallel.context.attention.kernels import Kernel
from tests.parallel import cases
from tests.parallel.context.attention import random_attention_error


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.slow
def test_any_tokens_heads_and_mask(size):
    def work(rank):
        for ulysses, _ in LAYOUTS[size]:
            group = RankGroup(dist.group.WORLD, ulysses)
            for seed in range(30):
                assert random_attention_error(group, seed) < 1e-5, (ulysses, seed)
            for seed in range(5):
                assert random_attention_error(group, seed, torch.bfloat16) < 3e-2, (ulysses, seed)

    on_ranks(size, work)


def test_ring_overlaps_each_transfer_and_holds_two_chunks():
    def work(rank):
        group, events, chunks = RankGroup(dist.group.WORLD), [], []
        start, attend = dist.batch_isend_irecv, Kernel.with_lse

        def starting(moves):
            chunks.extend(weakref.ref(move.tensor) for move in moves)
            events.append("send")
            return start(moves)

        def attending(*args):
            events.append(len({id(chunk()) for chunk in chunks if chunk() is not None}))
            return attend(*args)

        dist.batch_isend_irecv, Kernel.with_lse = starting, attending
        attention.attend(group, *torch.randn(3, 1, 4, 2, 8), None, (16,), (16,), Kernel())
        return events

    assert on_ranks(4, work) == [["send", 2, "send", 2, "send", 2, 1]] * 4


@torch.no_grad()
def test_ulysses_makes_two_collectives_a_layer_and_never_reads_a_value_in_one():
    model, inputs = cases.CASES["qwen_padded_batch"]()

    def work(rank):
        parallel.enable_parallelism(model, 2)(**inputs)
        with torch.profiler.profile() as profile:
            model(**inputs)
        return [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]

    for names in on_ranks(2, work):
        sent = Counter(name.removeprefix("c10d::").strip("_") for name in names if name.startswith("c10d::"))
        assert sent == {"allgather_base": 1, "alltoall_base": 2 * 3 + 2}  # the padding mask, once, and the output
        assert "aten::item" not in names[names.index("c10d::alltoall_base_") :]


@pytest.mark.parametrize(
    ("ranks", "per_node", "heads", "ulysses"),
    [(range(8), 8, 24, 8), (range(16), 8, 40, 8), (range(4), 8, 30, 4), (range(8), 8, 12, 4), (range(3), 8, 2, 1),
     (range(0, 16, 4), 8, 24, 2), (range(4), 1, 24, 1), (range(4), 4, 0, 4)],
)  # fmt: skip
def test_picked_sizes(ranks, per_node, heads, ulysses):
    assert pick_ulysses_size(ranks, per_node, heads) == ulysses
