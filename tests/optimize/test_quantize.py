"""Quantisation with torchao, and each way in which it is known to spoil a picture."""

import copy
import json

import pytest
import torch
from torch import nn

from benchmarks.models import reference
from cache_dit import optimize
from cache_dit.models.weights import is_plain
from cache_dit.optimize import QuantizeConfig, quant_types
from tests.optimize.support import OFFLOADS, close, codes, load_lora, picture, short
from tests.workflows import scenes

ao = pytest.importorskip("torchao.quantization")
slow = pytest.mark.slow


@pytest.fixture
def float8(monkeypatch):
    """float8's matmul runs on a CPU too, once torchao's check of the hardware is out of the way."""
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)


def quantized(model):
    return {name for name, weight in model.named_parameters() if not is_plain(weight)}


def warnings_of(caplog):
    return [code for code in codes(caplog) if code != "slow_quantization"]


@pytest.mark.parametrize("kind", quant_types.TYPES)
def test_each_type_keeps_the_picture_or_is_refused_with_one_that_runs(kind, float8, caplog):
    pipe = short().to(torch.bfloat16)
    expected = picture(pipe)
    if quant_types.why_not(kind, torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16):
        assert kind in ("float8_per_block", "int4_weight_only", "nvfp4")
        with pytest.raises(ValueError, match=f"'{kind}' cannot run in torch.bfloat16.*'float8_per_row' can"):
            optimize.quantize(pipe, kind)
        assert torch.equal(picture(pipe), expected)
    else:
        assert optimize.quantize(pipe.transformer, kind) is pipe.transformer
        assert 25 < reference.psnr(picture(pipe), expected) < 60 and warnings_of(caplog) == []


def test_a_dtype_that_cannot_run_is_refused_before_any_model_changes(float8):
    pipe = scenes.wan_two_experts().pipe
    pipe.transformer.to(torch.bfloat16)
    with pytest.raises(ValueError, match=r"float8_per_row' cannot run in torch\.float32.*'int8_per_row' can"):
        optimize.quantize(pipe, "float8_per_row")
    assert not quantized(pipe.transformer)
    optimize.quantize(pipe, "int8_per_row")
    assert quantized(pipe.transformer) == quantized(pipe.transformer_2) != set()


@pytest.mark.parametrize("regional", [True, False])
@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
def test_sensitive_layers_are_left_out(name, regional):
    model = optimize.quantize(short(name).transformer, quant_type="int8_weight_only", regional_quantize=regional)
    names = quantized(model)
    assert not any(word in name for name in names for word in ("embed", "norm", "adaln"))
    assert "proj_out.weight" not in names
    blocks = {n for n, w in model.named_parameters() if w.ndim == 2 and "blocks" in n and n.endswith("weight")}
    assert {name for name in blocks if "norm" not in name} <= names and (not regional or names <= blocks)


def test_the_fields_choose_the_layers():
    def names(**fields):
        return quantized(optimize.quantize(short().transformer, QuantizeConfig(quant_type="int8_per_row", **fields)))

    assert names(filter_fn=lambda _, name: name.endswith("0.ff.net.2")) == {"transformer_blocks.0.ff.net.2.weight"}
    assert all(name.startswith("single") for name in names(repeated_blocks=["FluxSingleTransformerBlock"]))
    assert {"attn" in name for name in names(exclude_layers=["attn"])} == {False}
    config = {"quant_type": "int8_per_row", "precision_plan": {"attn.to_k": "float8_weight_only"}}
    attention = optimize.quantize(short().transformer, config).transformer_blocks[0].attn
    assert ["Float8" in type(layer.weight).__name__ for layer in (attention.to_k, attention.to_q)] == [True, False]


def test_components():
    import diffusers

    pipe = diffusers.DiffusionPipeline.from_pretrained(reference.FLUX)
    config = {"components_to_quantize": {"text_encoder_2": {"quant_type": "int8_weight_only"}}}
    optimize.quantize(pipe, config)
    assert quantized(pipe.text_encoder_2) and not quantized(pipe.transformer)
    assert json.loads(json.dumps(optimize.applied(pipe))) == {"quantize_config": config}
    with pytest.raises(ValueError, match="'text_encodr'; did you mean 'text_encoder'"):
        optimize.quantize(pipe, components_to_quantize=["text_encodr"])


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("float8_per_row", torch.bfloat16),
        ("float8_per_tensor", torch.float16),
        ("float8_weight_only", torch.float32),
        ("int8_per_row", torch.float16),
        ("int8_per_tensor", torch.bfloat16),
        ("torchao's own", torch.bfloat16),
    ],
)
def test_a_row_of_zeros_never_gives_nan(kind, dtype, float8, caplog):
    if kind == "torchao's own":
        kind = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False, dtype=dtype) for _ in range(2))).requires_grad_(False)
    model[1].weight[3] = 0
    x = torch.randn(2, 20, 64, dtype=dtype)
    x[1] = 0
    expected = model(x)
    optimize.quantize(model, kind)
    assert "0.weight" in quantized(model) and close(model(x), expected, 0.1)
    assert torch.equal(model(x[1:]), expected[1:]) and "quantization_outliers" not in codes(caplog)


def with_outliers(pipe, where):
    """The same function, with one huge channel or token in what each block's last projection multiplies."""
    factor = 1e5 if where == "inputs" else 1e-5
    for block in pipe.transformer.blocks:
        values, out = block.attn1.to_v.requires_grad_(False), block.attn1.to_out[0].requires_grad_(False)
        values.weight[5] *= factor
        values.bias[5] *= factor
        out.weight[:, 5] /= factor
    return pipe


@pytest.mark.parametrize("kind", ["int8_per_row", "int8_per_tensor", "int8_weight_only"])
@pytest.mark.parametrize("where", ["inputs", "weights"])
def test_outliers_never_make_noise_in_silence(where, kind, caplog):
    pipe = with_outliers(short("wan"), where)
    expected = picture(pipe)
    psnr = reference.psnr(picture(optimize.quantize(pipe, kind)), expected)
    if where == "inputs" and kind != "int8_weight_only":
        assert psnr < 30 and "quantization_outliers" in codes(caplog) and "blocks.0.attn1.to_out.0" in caplog.text
    else:
        assert psnr > 30 and warnings_of(caplog) == ["layers_not_quantized"] * (where == "weights")


def test_one_huge_token_is_noticed_though_the_layers_whole_error_is_small(caplog):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False)).requires_grad_(False), torch.randn(1, 50, 64)
    x[0, 7] *= 20_000
    expected = model(x)
    result = optimize.quantize(model, "int8_per_tensor")(x)
    assert (result - expected).norm() < 0.04 * expected.norm() and warnings_of(caplog) == ["quantization_outliers"]


def test_no_global_flag_changes_and_the_users_config_neither():
    from torch._inductor import config as inductor

    config, before = ao.Int8DynamicActivationInt8WeightConfig(), inductor.get_config_copy()
    pipe = optimize.quantize(short(), config)
    picture(pipe)
    assert inductor.get_config_copy() == before and torch.get_float32_matmul_precision() == "highest"
    assert config.set_inductor_config and quantized(pipe.transformer)


@pytest.mark.parametrize(("compile", "said"), [(None, 1), (True, 0)])
def test_a_type_that_needs_compilation_says_so_once(compile, said, caplog):
    pipe = short()
    for _ in range(2):
        optimize.prepare(pipe, quantize_config="int8_weight_only", compile=compile)()
    assert caplog.text.count("Without compile=True") == said
    optimize.undo(pipe)
    assert optimize.applied(copy.deepcopy(pipe)) == {"quantize_config": {"quant_type": "int8_weight_only"}}
    with pytest.raises(ValueError, match=r"already quantised, as .*int8_weight_only"):
        optimize.quantize(pipe, "int8_per_row")


def test_temporarily_restores_the_very_weights():
    pipe = short()
    expected, weights = picture(pipe), list(pipe.transformer.parameters())
    with pytest.raises(KeyError), optimize.temporarily(pipe, quantize_config="int8_per_row"):
        assert not torch.equal(picture(pipe), expected)
        raise KeyError
    assert all(a is b for a, b in zip(weights, pipe.transformer.parameters(), strict=True))
    assert torch.equal(picture(pipe), expected) and optimize.applied(pipe) == optimize.notes(pipe) == {}


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_in_either_order(lora_first):
    expected, plain = picture(load_lora(short())), picture(short())
    pipe = optimize.quantize(load_lora(short()), "int8_per_row") if lora_first else None
    pipe = pipe or load_lora(optimize.quantize(short(), "int8_per_row"))
    assert reference.psnr(picture(pipe), expected) > reference.psnr(plain, expected) + 10
    assert not any("lora" in name for name in quantized(pipe.transformer))
    with pytest.raises((ValueError, RuntimeError, NotImplementedError)):  # rather than be lost
        pipe.fuse_lora()


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offload_in_either_order(offload, caplog):
    first, last = optimize.quantize(short(), "int8_per_row"), short()
    expected = picture(optimize.quantize(short(), "int8_per_row"))
    for pipe in (first, last):
        OFFLOADS[offload](pipe)
    if offload == "sequential":
        with pytest.raises(ValueError, match=r"sequential offload.*Quantise first"):
            optimize.quantize(last, "int8_per_row")
    else:
        assert torch.equal(picture(optimize.quantize(last, "int8_per_row")), expected)
    assert torch.equal(picture(first), expected) and warnings_of(caplog) == []
