"""backend="native": diffusers does the work, and we see that it is right and can be undone."""

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.counters import counted
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import disable_parallelism, enable_parallelism, hooks
from cache_dit.models import blocks
from tests.parallel import cases
from tests.support.cases import load

pytestmark = pytest.mark.matrix
HAS_NATIVE = hasattr(diffusers, "ContextParallelConfig")
needs_native = pytest.mark.skipif(not HAS_NATIVE, reason="this diffusers has no context parallelism")


def flux():
    model, inputs = cases.CASES["flux"]()
    return model, inputs | cases.flux(12, 6) | {"return_dict": True}


def z_image():
    model, inputs = cases.built("ZImageTransformer2DModel", dim=32, n_heads=2)
    return model, inputs | {"return_dict": False}


def wan():
    return cases.built("WanTransformer3DModel")


@needs_native
@pytest.mark.parametrize("make", [flux, z_image, wan])
@torch.no_grad()
def test_it_matches_and_can_be_undone(make):
    model, inputs = make()
    expected, alone = counted(model, **inputs)

    def work(rank):
        for _ in range(2):
            assert error(enable_parallelism(model, backend="native")(**inputs), expected) < 1e-5
            assert counted(model, **inputs)[1].products < 0.9 * alone.products
            assert not hooks.attached(model, hooks.HookOrder.PARALLEL).ours.plans
            disable_parallelism(model)
        assert rank or error(model(**inputs), expected) == 0  # alone, so any exchange would fail

    on_ranks(2, work)


@needs_native
@pytest.mark.slow
@torch.no_grad()
def test_foreign_code_gets_our_backend(caplog):
    (model, inputs), calls = flux(), []
    block = blocks.find_blocks(model)[0]

    class Counting(type(block.attn.processor)):
        def __call__(self, attn, x, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
            calls.append(x.shape)
            x = x.cumsum(1) if len(calls) > 2 else x
            return super().__call__(attn, x, encoder_hidden_states, attention_mask, image_rotary_emb)

    def results():
        calls.clear()
        with block.ff.register_forward_hook(lambda _, args, x: x - x.mean(1, keepdim=True)):
            hooked = model(**inputs)
        before = block.attn.processor
        block.attn.set_processor(Counting())
        outputs = [hooked, *(model(**inputs) for _ in range(3))]
        block.attn.set_processor(before)
        return [*outputs, model(**inputs)], calls.copy()

    expected, shapes = results()

    def work(rank):
        got, seen = enable_parallelism(model, backend="native") and results()
        assert error(got, expected) < 1e-5 and seen == shapes
        assert rank or "backend='native' is not used" in caplog.text

    on_ranks(2, work, timeout=30)


@needs_native
@pytest.mark.slow
def test_with_a_block_cache_and_offload():  # cache-dit 1094, diffusers 12533
    pipe = load("flux")
    cache_dit.enable_cache(
        pipe, cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.9)
    )
    expected = reference.generate(pipe, 0, 3)
    assert cache_dit.summary(pipe, logging=False)[-1].cached_steps

    def work(rank):
        pipe.enable_model_cpu_offload(device="cpu")
        cache_dit.enable_cache(pipe, parallelism_config=cache_dit.ParallelismConfig("native", ulysses_size=2))
        for _ in range(2):
            assert error(reference.generate(pipe, 0, 3), expected) < 1e-4

    on_ranks(2, work)


@pytest.mark.skipif(not hasattr(getattr(diffusers, "ContextParallelConfig", 0), "mesh"), reason="needs diffusers 0.38")
@torch.no_grad()
def test_uneven_text_on_the_mesh_of_one_replica():
    model, inputs = cases.CASES["flux"]()
    calls = [inputs | cases.flux(12, 7), inputs | cases.flux(8, 3)]  # on gloo, diffusers gathers only even shards
    expected = [model(**call) for call in calls]

    def work(rank):
        mesh = torch.distributed.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replica", "ring", "ulysses"))
        config = cache_dit.ParallelismConfig("native", ulysses_size=2, ulysses_anything=True)
        cache_dit.parallel.prepare(model, config, mesh)()
        assert error(model(**calls[rank // 2]), expected[rank // 2]) < 1e-5

    on_ranks(4, work, timeout=30)


@needs_native
def test_a_wrong_plan_or_none_is_refused():
    (model, inputs), (sd3, _) = flux(), cases.CASES["sd3"]()

    def work(rank):
        plan = {
            "": {
                name: entry
                for name, entry in model._cp_plan[""].items()
                if name not in ("txt_ids", "encoder_hidden_states")
            }
        }
        with pytest.raises(ValueError, match="gives another result"):  # the text would count once for each rank
            enable_parallelism(model, backend="native", cp_plan=model._cp_plan | plan)(**inputs)
        with pytest.raises(ValueError, match=r"fails under diffusers.*divisible.*leave backend at 'auto'"):
            enable_parallelism(model, backend="native")(**inputs | cases.flux(13, 6))
        with pytest.raises(ValueError, match="has no plan"):
            enable_parallelism(sd3, backend="native")
        with pytest.raises(ValueError, match="attention that diffusers cannot shard"):
            enable_parallelism(sd3, backend="native", cp_plan={"proj_out": model._cp_plan["proj_out"]})

    on_ranks(2, work)


@pytest.mark.skipif(HAS_NATIVE, reason="this diffusers has context parallelism")
def test_an_old_diffusers_is_named():
    model, _ = flux()

    def work(rank):
        with pytest.raises(ValueError, match=f"needs diffusers 0.36 or later, not {diffusers.__version__}"):
            enable_parallelism(model, backend="native")

    on_ranks(2, work)
