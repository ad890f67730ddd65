"""Caches on a model that diffusers or a server shards, and on ranks that share nothing."""

import sys
import types

import diffusers
import pytest
import torch
import torch.distributed as dist

import cache_dit
from benchmarks.launch import error, on_ranks
from cache_dit import ranks
from cache_dit.models import internals
from tests.parallel import cases
from tests.support.loops import TEXTS, Field

needs_native = pytest.mark.skipif(not hasattr(diffusers, "ContextParallelConfig"), reason="no context parallelism")


def run(model, inputs, first_blocks, steps=6):
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=first_blocks, max_warmup_steps=1, residual_diff_threshold=0.05, enable_separate_cfg=False
    )
    cache_dit.enable_cache(model, config, num_inference_steps=steps)
    torch.manual_seed(0)
    x, drift = torch.randn(2, 1, 4, 2, 4, 4)
    drift[:, :, 0] = 0  # only the second rank's tokens move
    outputs = [model(**inputs | {"hidden_states": x + 0.05 * step * drift}) for step in range(steps)]
    return outputs, cache_dit.summary(model, logging=False)[-1]


@needs_native
@pytest.mark.matrix
@pytest.mark.parametrize("owner", ["diffusers", "vllm_omni.diffusion.distributed.parallel_state"])
@torch.no_grad()
def test_it_skips_what_one_process_skips(owner):
    model, inputs = cases.CASES["wan"]()
    expected = {first: run(model, inputs, first) for first in (1, 2)}
    assert all(0 < len(stats.cached_steps) < 5 for _, stats in expected.values())

    def work(rank):
        with internals.cpu_as_accelerator():
            model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
        if owner != "diffusers":  # the same hooks, but only the server's state tells of them
            model._parallel_config = None
            coordinator = types.SimpleNamespace(device_group=dist.group.WORLD)
            sys.modules[owner] = types.SimpleNamespace(get_sp_group=lambda: coordinator)
        for first, (outputs, alone) in expected.items():
            got, stats = run(model, inputs, first)
            assert stats.cached_steps == alone.cached_steps and error(got, outputs) < 1e-4
            assert stats.residual_diffs == pytest.approx(alone.residual_diffs, rel=1e-3)

    on_ranks(2, work, timeout=20)


@torch.no_grad()
def test_replicas_never_talk_and_that_is_said_once(caplog):
    model, inputs = cases.CASES["wan"]()

    def work(rank):
        assert run(model, inputs, 1, steps=4 + 2 * rank)[1].cached_steps  # with a collective, the longer would hang
        return caplog.text.count("independent replicas")

    assert on_ranks(2, work, timeout=20)[0] == 1


@pytest.mark.parametrize("with_scheduler", [False, True])
def test_ranks_with_uneven_shards_compute_the_same_steps(with_scheduler):
    def computed(rank, sharded=True):
        scheduler, model = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), Field()
        model._is_parallelized = sharded
        cache_dit.enable_cache(model, **{"scheduler": scheduler} if with_scheduler else {"num_inference_steps": 24})
        x = torch.randn(1, (32768, 128)[rank], 8)
        scheduler.set_timesteps(24)
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t, TEXTS[0])[0], t, x)[0]
        return cache_dit.summary(model, logging=False)[0].computed_steps

    assert on_ranks(2, computed, timeout=20) == [computed(0, False)] * 2 != [computed(1, False)] * 2


def test_uneven_and_padded_shards_are_recognised():
    x = torch.arange(7.0).view(1, 7, 1)

    def work(rank):
        with ranks.sharded_over(dist.group.WORLD):
            return [ranks.shard_like(x, torch.empty(1, n, 1)).flatten().tolist() for n in ([3, 2, 2][rank], 3)]

    assert on_ranks(3, work) == [[[0, 1, 2]] * 2, [[3, 4], [3, 4, 5]], [[5, 6], [6, 0, 0]]]
