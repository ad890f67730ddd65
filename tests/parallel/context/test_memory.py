"""No rank holds more than one process would, even on the call that tries the blocks out."""

import gc
import weakref

import pytest
import torch

import cache_dit
from benchmarks.launch import LAYOUTS, error, on_ranks
from benchmarks.parallel import memory as parallel_memory
from benchmarks.parallel.memory import measure
from tests.parallel import cases

SIDE = 20


def cogview4(side):
    """It adds the outer product of its padding mask to the logits."""
    model, inputs = cases.built("CogView4Transformer2DModel", num_layers=2)
    mask = cases.padded(3, 5)[:1].long()
    return model, inputs | {"hidden_states": torch.randn(1, 4, 2 * side, 2 * side), "attention_mask": mask}


def hunyuan_video_15(side):
    model, inputs = parallel_memory.hunyuan_video_15(side)
    return model, inputs | {"encoder_attention_mask": cases.padded(2, 6)[:1].float()}


def flux_expanded_mask(side):
    """The caller's padding mask is N x N in shape, but a vector in memory."""
    model, inputs = parallel_memory.flux(side)
    tokens = side**2 + inputs["encoder_hidden_states"].shape[1]
    mask = (torch.arange(tokens) != 2).expand(1, 1, tokens, tokens)
    return model, inputs | {"joint_attention_kwargs": {"attention_mask": mask}}


def wan_per_token_timesteps(side):
    model, inputs = parallel_memory.wan(side)
    return model, inputs | {"timestep": torch.randint(1000, (1, side**2))}


@pytest.mark.parametrize(
    "make",
    [
        hunyuan_video_15,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (parallel_memory.flux, flux_expanded_mask, wan_per_token_timesteps, cogview4)
        ),
    ],
)
@torch.no_grad()
def test_the_first_call_is_lean_and_a_padding_mask_stays_a_vector(make):
    model, inputs = make(SIDE)
    expected, alone = measure(model, inputs)

    def work(rank):
        for layout in LAYOUTS[2]:
            output, memory = measure(cache_dit.enable_parallelism(model, *layout), inputs)
            assert error(output, expected) < 1e-5
            assert memory.peak <= alone.peak and memory.live < 0.1 * alone.peak, (memory.peak, memory.live, alone.peak)
            assert make in (parallel_memory.flux, wan_per_token_timesteps) or memory.largest < SIDE**4

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "longer"),
    [
        ("hunyuan_image_to_video", {"hidden_states": (1, 4, 4, 7, 7)}),
        ("wan_image_to_video", {"hidden_states": (1, 4, 1, 18, 18)}),
        ("sd35_controlnet", {"encoder_hidden_states": (2, 77, 32)}),
        ("cogvideox", {"hidden_states": (2, 2, 4, 16, 16)}),
    ],
)
@torch.no_grad()
def test_a_plan_found_on_few_tokens_holds_for_many(name, longer):
    model, inputs = cases.CASES[name]()
    inputs |= {key: torch.randn(shape) for key, shape in longer.items()}
    expected = model(**inputs)
    assert max(on_ranks(3, lambda rank: error(cache_dit.enable_parallelism(model)(**inputs), expected))) < 1e-5


@torch.no_grad()
def test_a_deleted_model_is_freed_at_once():
    def work(rank):
        model, inputs = cases.CASES["flux"]()
        cache_dit.enable_parallelism(model)(**inputs)
        gc.collect()
        gc.disable()
        weight = weakref.ref(model.transformer_blocks[0].attn.to_q.weight)
        del model
        return weight() is None

    assert on_ranks(2, work) == [True, True]
