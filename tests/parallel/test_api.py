"""Switching on and off, and what happens when the ranks or the settings are wrong."""

import copy
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import diffusers
import peft
import pytest
import torch

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import ParallelismConfig, disable_parallelism, enable_parallelism, hooks, parallel
from tests.parallel import cases
from tests.workflows.scenes import SCENES


def attributes(pipe):
    return type(pipe), set(vars(pipe)), [set(vars(module)) for module in pipe.transformer.modules()]


@pytest.mark.matrix
def test_disabling_restores_everything_and_enabling_again_works():
    pipe = reference.load("flux")
    expected, before = reference.generate(pipe, 0, 1), attributes(pipe)

    def work(rank):
        for _ in range(2):
            assert enable_parallelism(pipe) is pipe and parallel.config_of(pipe.transformer).strify() == "Ulysses2"
            assert error(reference.generate(pipe, 0, 1), expected) < 1e-4
            twin = copy.deepcopy(pipe)
            disable_parallelism(pipe)
            assert attributes(pipe) == before and parallel.config_of(pipe.transformer) is None
        if rank:  # alone, so any exchange would fail
            assert all(torch.equal(reference.generate(one, 0, 1), expected) for one in (pipe, twin))

    on_ranks(2, work)


def test_disabling_on_the_transformer_frees_its_pipeline_and_a_new_transformer_is_sharded():
    pipe = reference.load("flux")
    expected = reference.generate(pipe, 0, 1)

    def work(rank):
        enable_parallelism(pipe).transformer = copy.deepcopy(pipe.transformer)
        assert error(reference.generate(pipe, 0, 1), expected) < 1e-4 and parallel.config_of(pipe.transformer)
        disable_parallelism(pipe.transformer)
        assert rank or torch.equal(reference.generate(pipe, 0, 1), expected)

    on_ranks(2, work)


def test_settings_that_hold_for_a_while():
    model, ring = cases.Stack(), ParallelismConfig(ring_size=2)

    def work(rank):
        group = torch.distributed.new_group()
        with parallel.temporarily(model, ring):
            assert parallel.group_of(model) is torch.distributed.group.WORLD
        assert parallel.config_of(model) is parallel.group_of(model) is None
        with parallel.temporarily(enable_parallelism(model, group=group), ring):
            assert parallel.config_of(model).strify() == "Ring2" and parallel.group_of(model) is group
        assert parallel.config_of(model).strify() == "Ulysses2" and parallel.group_of(model) is group

    on_ranks(2, work)


def unseeded(pipe, **changes):
    tokens, pooled, *_ = reference.embeddings(0, 1, "cpu")
    call = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "latent"} | changes
    return pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, **call).images


@pytest.mark.parametrize("bare", [False, True])
def test_unseeded_ranks_make_the_first_ranks_picture(bare):  # vllm-omni 2176 and 2252
    pipe = reference.load("flux")
    torch.manual_seed(0)
    expected = [unseeded(pipe), unseeded(pipe)]

    def work(rank):
        torch.manual_seed(rank)
        enable_parallelism(pipe.transformer if bare else pipe)
        first = unseeded(pipe)
        if rank and not bare:
            torch.rand(1)
        assert error([first, unseeded(pipe)], expected) < 1e-4

    on_ranks(2, work)


def test_ranks_that_differ_all_get_an_error_and_can_go_on():
    pipe = reference.load("flux")
    model, inputs = cases.CASES["flux"]()
    expected = unseeded(pipe, generator=torch.Generator().manual_seed(0))

    def work(rank):
        def refused(cause):
            return pytest.raises(ValueError, match=f"the ranks were given different {cause}")

        with refused("shapes or settings"):
            enable_parallelism(pipe, ulysses_size=2 + rank)
        enable_parallelism(pipe)
        for change in ({"height": 32 + 16 * rank}, {"num_inference_steps": 2 + rank}, {"guidance_scale": 1.0 + rank}):
            with refused("shapes or settings"):
                unseeded(pipe, **change)
        with refused("values"):
            unseeded(pipe, generator=torch.Generator().manual_seed(rank))
        cache_dit.enable_cache(pipe, cache_dit.DBCacheConfig(residual_diff_threshold=0.1 + rank / 10))
        with refused("shapes or settings"):
            unseeded(pipe)
        cache_dit.enable_cache(pipe, cache_dit.DBCacheConfig())
        with refused("shapes or settings"), cache_dit.override(speedup=1) if rank else nullcontext():
            unseeded(pipe)
        cache_dit.disable_cache(pipe)
        assert error(unseeded(pipe, generator=torch.Generator().manual_seed(0)), expected) < 1e-4
        if rank:
            pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
        with refused("shapes or settings"):
            unseeded(pipe)

        with refused("shapes or settings"):
            enable_parallelism(model)(**inputs | cases.flux(8 + rank))
        with refused("shapes or settings"):
            model.set_attention_backend(["native", "_native_math"][rank])
            model(**inputs)
        model.set_attention_backend("native")
        for weight in model.parameters():
            weight += rank * 0.1
        with refused("values"):
            enable_parallelism(model)

    on_ranks(2, work, timeout=30)


@pytest.mark.parametrize("fate", ["dies", "stalls"])
@pytest.mark.slow
def test_a_lost_rank_ends_the_others(fate, tmp_path):
    model, inputs = cases.CASES["wan"]()

    def stall(*_):
        while fate == "stalls" and not (tmp_path / "over").exists():
            time.sleep(0.1)
        os._exit(1)

    def work(rank):
        enable_parallelism(model, ring_size=2)(**inputs)
        torch.distributed.barrier()  # the slow part is over, so a group with a short timeout can take over
        short = torch.distributed.new_group(timeout=timedelta(seconds=3))
        hooks.attached(model, hooks.HookOrder.PARALLEL).group.process_group = short
        parallel.comm.sync._GRACE = 0  # for the other rank to tell of the same error
        if rank:
            model.blocks[1].forward = stall
        with pytest.raises(RuntimeError, match="restart the job"):
            model(**inputs)
        (tmp_path / "over").touch()
        return "ended"

    assert on_ranks(2, work) == ["ended", None]


@pytest.mark.slow
def test_a_pipeline_that_keeps_keys_and_values_between_steps_is_refused():
    run = SCENES["flux2_kv_cache"]()

    def work(rank):
        with pytest.raises(ValueError, match="cannot be sharded: it is given a Flux2KVLayerCache"):
            enable_parallelism(run.pipe) and run()

    on_ranks(2, work, timeout=30)


def test_refusals_leave_the_model_as_it_was():
    model, inputs = cases.CASES["flux"]()
    unet = diffusers.UNet2DModel(
        block_out_channels=(32,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"]
    )

    def work(rank):
        with pytest.raises(ValueError, match="ulysses_size=2 x ring_size=2 needs 4 ranks, but there are 2"):
            enable_parallelism(model, 2, 2)
        with pytest.raises(ValueError, match="UNet2DModel cannot be sharded: it mixes tokens outside attention"):
            enable_parallelism(unet)
        with pytest.raises(ValueError, match="attention_backend='sage' cannot be used"):
            cache_dit.enable_cache(model, parallelism_config=ParallelismConfig(ring_size=2, attention_backend="sage"))
        with pytest.raises(ValueError, match="'flex' attention backend"):
            parallel.prepare(model, ParallelismConfig(ring_size=2), attention_backend="flex")
        assert parallel.config_of(model) is parallel.config_of(unet) is None

        enable_parallelism(model)(**inputs)
        with torch.enable_grad(), pytest.raises(ValueError, match="no gradients"):
            model(**inputs | {"timestep": torch.ones(1, requires_grad=True)})

    on_ranks(2, work)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"ulysses_size": 0}, ValueError, "ulysses_size must be a whole number, 1 or more; got 0"),
        ({"ring_size": "2"}, TypeError, "ring_size must be a whole number"),
        ({"ring_size": 2}, ValueError, "torchrun --nproc-per-node 2"),
        ({"backend": "nccl"}, ValueError, "backend='nccl' is unknown"),
        ({"mesh": (2, 2)}, TypeError, "mesh must be a DeviceMesh"),
        ({"group": [0, 1]}, TypeError, "group must be a ProcessGroup"),
        ({"cp_plan": "blocks"}, TypeError, "cp_plan must be a dict"),
    ],
)
def test_bad_settings(settings, kind, words):
    with pytest.raises(kind, match=re.escape(words)):
        enable_parallelism(torch.nn.Identity(), **settings)


def test_tp_size_counts_towards_the_ranks():
    with pytest.raises(ValueError, match="tp_size=2 needs 2 ranks"):
        parallel.prepare(torch.nn.Identity(), ParallelismConfig(tp_size=2))


def test_one_process_runs_as_it_is(caplog):
    model, _ = cases.CASES["flux"]()
    assert parallel.config_of(enable_parallelism(model)) is None and "one rank" in caplog.text


def test_shardable_needs_no_weights():
    with torch.device("meta"):
        flux, sana = diffusers.FluxTransformer2DModel(), diffusers.SanaTransformer2DModel(num_layers=1)
    assert parallel.shardable(flux).startswith("likely (57 blocks, 24 heads)")
    assert parallel.shardable(sana).startswith("no: it mixes tokens outside attention")
    assert parallel.shardable(torch.nn.Linear(1, 1)).startswith("no: it has no blocks")


@pytest.mark.slow
def test_threads_take_turns():
    model, inputs = cases.CASES["wan"]()
    expected = model(**inputs)

    def work(rank):
        enable_parallelism(model)
        with ThreadPoolExecutor(3) as pool:
            return max(pool.map(lambda _: error(model(**inputs), expected), range(6)))

    assert max(on_ranks(2, work, timeout=30)) < 1e-5
