"""Quantisation with all the rest, through `enable_cache`."""

import pytest
import torch

import cache_dit
from benchmarks.launch import on_ranks
from benchmarks.models import reference
from cache_dit import optimize
from tests.optimize.support import LAYOUTS, OFFLOADS, Graphs, close, load_lora, picture, short
from tests.support.cases import POLICIES, load

pytest.importorskip("torchao")
pytestmark = pytest.mark.slow


def warnings_of(pipe):
    return set(optimize.notes(pipe).values()) - {"slow_quantization"}


@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
def test_the_one_call_keeps_the_picture(name):
    pipe, graphs = short(name), Graphs()
    dial = picture(cache_dit.enable_cache(pipe, speedup=3), 9)
    settings = {"quantize_config": "int8_per_row", "attention_backend": "auto"}
    cache_dit.enable_cache(pipe, speedup=3, compile=graphs.options, **settings)
    result = picture(pipe, 9)
    assert reference.psnr(result, dial) > 30 and graphs.made == 1 + (name == "flux") and not warnings_of(pipe)
    stats = cache_dit.summary(pipe)[-1]
    assert stats.cached_steps and stats.optimizations.keys() == {"compile", *settings}
    cache_dit.disable_cache(pipe)
    assert optimize.applied(pipe) == {"quantize_config": {"quant_type": "int8_per_row"}}


def test_given_alone_they_skip_nothing_and_a_later_call_leaves_them_on():
    pipe = cache_dit.enable_cache(short(), quantize_config="int8_per_row", attention_backend="_native_math")
    with reference.work_meter(pipe.transformer) as work:
        picture(pipe, 6)
    before = optimize.applied(pipe)
    assert work[0] == pytest.approx(6) and optimize.applied(cache_dit.enable_cache(pipe, speedup=2)) == before


def test_a_lora_the_block_cache_and_a_plan_on_compiled_quantised_blocks():
    pipe, eager, graphs = short(), short(), Graphs()
    for each, compile in ((pipe, graphs.options), (eager, None)):
        del each.transformer.transformer_blocks[:]
        load_lora(cache_dit.enable_cache(each, quantize_config="int8_weight_only", compile=compile))
    plan = cache_dit.calibrate(eager, lambda pipe: picture(pipe, 8), 2)
    for settings in (POLICIES["blocks"], {"cache_config": plan}):
        assert close(*(picture(cache_dit.enable_cache(each, **settings), 8) for each in (pipe, eager)))
    assert graphs.made == 1 and not warnings_of(pipe)


@pytest.mark.parametrize("offload", ["model", "group"])
def test_offload_moves_compiled_quantised_blocks(offload):
    pipe, graphs = short(), Graphs()
    del pipe.transformer.transformer_blocks[:]
    expected = picture(cache_dit.quantize(pipe, "int8_weight_only"))
    OFFLOADS[offload](cache_dit.enable_cache(pipe, compile=graphs.options))
    assert all(close(picture(pipe), expected) for _ in range(2)) and graphs.runs >= 8 and not warnings_of(pipe)


@pytest.mark.parametrize(("layout", "parallel_first"), [("ring", True), ("cfg", True), ("shard_weights", False)])
def test_parallel(layout, parallel_first):
    pipe = short("pixart")
    expected = picture(cache_dit.quantize(short("pixart"), "int8_per_row"))

    def work(rank):
        changes = [
            lambda: picture(cache_dit.enable_parallelism(pipe, **LAYOUTS[layout])) if parallel_first else None,
            lambda: cache_dit.enable_cache(pipe, quantize_config="int8_per_row", compile=Graphs().options),
            lambda: None if parallel_first else cache_dit.enable_parallelism(pipe, **LAYOUTS[layout]),
        ]
        for change in changes:
            change()
        assert reference.psnr(picture(pipe), expected) > 45 and not warnings_of(pipe), optimize.notes(pipe)

    on_ranks(2, work)


def test_sharded_weights_are_refused_with_the_right_order():
    pipe = short()

    def work(rank):
        cache_dit.enable_parallelism(pipe, **LAYOUTS["shard_weights"])
        with pytest.raises(ValueError, match=r"quantize_config.*shard_weights.*Call disable_parallelism"):
            cache_dit.enable_cache(pipe, quantize_config="int8_per_row")

    on_ranks(2, work)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [True, {"mode": "reduce-overhead"}])
def test_float8_on_a_gpu(compile):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")
    pipe = load("wan").to("cuda", torch.bfloat16)
    expected = picture(pipe, 8)
    cache_dit.enable_cache(pipe, compile=compile, quantize_config="float8_per_row", attention_backend="auto")
    assert all(reference.psnr(picture(pipe, 8), expected) > 25 for _ in range(3)) and not warnings_of(pipe)
