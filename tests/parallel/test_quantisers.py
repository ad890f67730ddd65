"""Quantised models, sharded and cached. Each case skips unless its library is installed."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit.models.weights import is_quantised, parts

pytestmark = pytest.mark.slow


def replace_linears(model, make):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and layer.in_features % 64 == layer.out_features % 64 == 0:
                setattr(parent, name, make(layer))


def torchao(config):
    def quantise(model):
        library = pytest.importorskip("torchao.quantization")
        with mock.patch.object(library.quant_api, "_check_hardware_support"):  # fp8's matmul runs on a CPU too
            library.quantize_(model, getattr(library, config)())

    return quantise


def bitsandbytes(name, **options):
    def quantise(model):
        def make(layer):
            new = getattr(library.nn, name)(layer.in_features, layer.out_features, layer.bias is not None, **options)
            new.load_state_dict(layer.state_dict())
            return new.to("cpu").eval()

        library = pytest.importorskip("bitsandbytes")
        replace_linears(model, make)

    return quantise


def gguf_q8(model):
    def make(layer):
        new = utils.GGUFLinear(layer.in_features, layer.out_features, compute_dtype=torch.float32)
        packed = torch.from_numpy(gguf.quants.quantize(layer.weight.detach().float().numpy(), kind))
        new.weight, new.bias = utils.GGUFParameter(packed, quant_type=kind), layer.bias
        return new

    gguf = pytest.importorskip("gguf")
    utils, kind = pytest.importorskip("diffusers.quantizers.gguf.utils"), gguf.GGMLQuantizationType.Q8_0
    replace_linears(model, make)


def bfl(kind):
    def quantise(model):
        def make(layer):
            new = utils.QUANTIZED_LINEARS[kind](layer.in_features, layer.out_features, compute_dtype=torch.float32)
            packed = getattr(utils, f"quantize_{kind}")(layer.weight.detach())
            state = dict(zip(("weight", "weight_scale", "weight_scale_2"), packed, strict=False))
            new.load_state_dict(state | {"bias": layer.bias, "input_scale": torch.tensor(1.0)}, strict=False)
            return new.eval()

        utils = pytest.importorskip("diffusers.quantizers.bfl.utils")
        replace_linears(nn.ModuleList([model.transformer_blocks, model.single_transformer_blocks]), make)

    return quantise


QUANTISERS = {
    "bfl fp8": bfl("fp8r"),
    "bfl nvfp4": bfl("nvfp4"),
    "torchao fp8": torchao("Float8DynamicActivationFloat8WeightConfig"),
    "torchao fp8 weights": torchao("Float8WeightOnlyConfig"),
    "torchao int8": torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao int8 weights": torchao("Int8WeightOnlyConfig"),
    "bitsandbytes int8": bitsandbytes("Linear8bitLt", has_fp16_weights=False, threshold=6.0),
    "bitsandbytes nf4": bitsandbytes("Linear4bit", quant_type="nf4", compute_dtype=torch.float32),
    "gguf q8": gguf_q8,
    "layerwise casting": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}
CACHES = {
    "steps": {"speedup": 1.5},
    "blocks": {
        "cache_config": cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.3)
    },
    "layers": {"cache_config": cache_dit.LayerCacheConfig("single_transformer_blocks.*.attn", interval=2)},
}


@pytest.mark.parametrize("quantise", QUANTISERS.values(), ids=QUANTISERS)
def test_sharded_and_cached(quantise):
    """Sharding may add no more error than quantising did, and a cache must still skip and keep the picture."""
    pipe = reference.load("flux")
    exact = reference.generate(pipe, 0, 6)
    quantise(pipe.transformer)
    expected = reference.generate(pipe, 0, 6)
    quantised = reference.psnr(expected, exact)
    assert 15 < quantised < 90

    def work(rank):
        sharded = reference.psnr(reference.generate(cache_dit.enable_parallelism(pipe), 0, 6), expected)
        assert sharded > quantised - 3, (sharded, quantised)
        cache_dit.disable_parallelism(pipe)
        for name, settings in list(CACHES.items())[rank::2]:
            cached = reference.generate(cache_dit.enable_cache(pipe, **settings), 0, 6)
            assert not torch.equal(cached, expected) and reference.psnr(cached, expected) > 18, name

    on_ranks(2, work, timeout=60)


def held(model):
    return sum((x.to_local() if hasattr(x, "placements") else x).nbytes for w in model.parameters() for x in parts(w))


@pytest.mark.parametrize("name", QUANTISERS)
def test_quantised_weights_are_compared_and_then_sharded_or_refused(name):
    pipe = reference.load("flux")
    model = pipe.transformer
    assert not is_quantised(model)
    QUANTISERS[name](model)
    assert is_quantised(model)
    expected, size = reference.generate(pipe, 0, 1), held(model)
    packed = parts(model.single_transformer_blocks[0].attn.to_q.weight)[0].as_subclass(torch.Tensor).detach()

    def work(rank):
        packed.view(torch.uint8)[3, -1] ^= rank
        with pytest.raises(ValueError, match="different values in their weights"):
            cache_dit.enable_parallelism(pipe, cfg_size=2)
        packed.view(torch.uint8)[3, -1] ^= rank
        if name.startswith(("bitsandbytes", "gguf")):
            with pytest.raises(ValueError, match=r"weights of type (Int8Params|Params4bit|GGUFParameter)"):
                cache_dit.enable_parallelism(pipe, cfg_size=2, shard_weights=True)
        else:  # with no second branch to take, each half computes the very same as one process
            cache_dit.enable_parallelism(pipe, cfg_size=2, shard_weights=True).to("cpu")
            with torch.inference_mode():
                assert torch.equal(reference.generate(pipe, 0, 1), expected) and held(model) < 0.51 * size
            cache_dit.disable_parallelism(pipe)
        assert torch.equal(reference.generate(pipe, 0, 1), expected) and held(model) == size

    on_ranks(2, work, timeout=60)


def test_a_scale_for_the_whole_batch_does_not_keep_the_guidance_branches_together(caplog):
    pipe = reference.load("pixart")
    exact = reference.generate(pipe, 0, 2)
    QUANTISERS["torchao fp8"](pipe.transformer)
    expected = reference.generate(pipe, 0, 2)

    def work(rank):
        got = reference.generate(cache_dit.enable_parallelism(pipe, cfg_size=2), 0, 2)
        assert "stay together" not in caplog.text and not torch.equal(got, expected)
        assert reference.psnr(got, expected) > reference.psnr(expected, exact) - 3

    on_ranks(2, work, timeout=60)


@pytest.mark.parametrize("compile_first", [True, False])
def test_sharded_weights_with_our_quantisation_and_compiled_blocks(compile_first):
    pytest.importorskip("torchao")
    pipe, graphs = reference.load("flux"), []
    del pipe.transformer.transformer_blocks[1:], pipe.transformer.single_transformer_blocks[2:]
    compiled = {"backend": lambda graph, _: graphs.append(graph) or graph}
    quantise = functools.partial(cache_dit.enable_cache, pipe, quantize_config="int8_weight_only")

    def work(rank):
        cache_dit.enable_parallelism(pipe, shard_weights=True)
        with pytest.raises(ValueError, match="shard_weights"):
            quantise()
        cache_dit.disable_parallelism(pipe)
        assert not is_quantised(pipe.transformer)
        expected, size = reference.generate(quantise(), 0, 1), held(pipe.transformer)
        steps = [
            lambda: cache_dit.enable_parallelism(pipe, shard_weights=True),
            lambda: cache_dit.enable_cache(pipe, compile=compiled),
        ]
        for step in steps[:: -1 if compile_first else 1]:
            step()
        assert error(reference.generate(pipe, 0, 1), expected) < 1e-4 and held(pipe.transformer) < 0.51 * size
        assert 0 < len(graphs) <= 3

    on_ranks(2, work, timeout=120)
