"""The rest of cache-dit's interface: masks, forecasters, adapters, labels, and which policy a call gets."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cache_dit
from benchmarks.models import reference
from cache_dit import BlockAdapter, BlockAdapterRegister, DBCacheConfig, ForwardPattern, ParamsModifier, steps_mask
from cache_dit import TaylorSeerCalibratorConfig as Taylor
from cache_dit.caching.storage import TensorStore
from tests.legacy.toys import Toy, eager, inputs, trace
from tests.support.cases import counted, load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("preset", "digits"),
    [
        ("slow", "1111111101110011100110010001"),
        ("medium", "1111110110001100011000110001"),
        ("fast", "1111110100010000100000100001"),
        ("ultra", "1111001000001000000100000001"),
        ("medium", "111101101001"),
        ("slow", "1111111101110011"),
        ("fast", "1111100000000001"),
        ("medium", "11111101100011000101"),
        ("ultra", "111111001000001000000100000001"),
        ("medium", "11111111111111110011100000111000001110000011100001"),
        ("fast", "1101"),
    ],
)
def test_preset_masks(preset, digits):
    assert steps_mask(total_steps=len(digits), mask_policy=preset) == [int(digit) for digit in digits]


def test_masks_from_bins_and_masks_that_cannot_be_made():
    assert steps_mask([2, 1], [1, 2, 3]) == [1, 1, 0, 1, 0, 0, 0, 0, 0]
    assert steps_mask([2, 1], [1, 2, 3], total_steps=3) == [1, 1, 0]
    for caught in (AssertionError, ValueError):
        for arguments in ({"total_steps": 7}, {}, {"compute_bins": [1], "cache_bins": [1], "total_steps": 3}):
            with pytest.raises(caught, match="total_steps"):
                steps_mask(**arguments)
    with pytest.raises(ValueError, match="'quick'"):
        steps_mask(total_steps=28, mask_policy="quick")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (Taylor(), [1, 23, 46, 56]),
        (Taylor(taylorseer_order=2), [1, 24.5, 46.75, 59]),
        (cache_dit.CalibratorConfig(True, calibrator_kwargs={"n_derivatives": 2}), [1, 24.5, 46.75, 59]),
        (cache_dit.FoCaCalibratorConfig(), [2, 23, 52.5, 72.5]),
        (cache_dit.DMDCalibratorConfig(), [1, 23, 46, 56]),
    ],
)
def test_forecasts_of_a_parabola(config, expected):
    (forecaster, _), forecasts = config.forecaster_for(TensorStore(), True), []
    for step in range(9):
        if step in (0, 1, 3, 4, 6):
            forecaster.record(step, torch.tensor([step**2.0]))
        else:
            forecasts.append(forecaster.forecast(step).item())
    assert forecasts == expected


@pytest.mark.parametrize("scale", [1, 0])
def test_dmd_continues_a_damped_rotation_for_each_item_of_a_batch(scale):
    def value(step):
        angles = torch.tensor([[0.1], [0.25]]) * step + torch.arange(6)
        return (scale * 0.95**step * angles.cos()).view(2, 3, 2)

    forecaster, _ = cache_dit.DMDCalibratorConfig().forecaster_for(TensorStore(), True)
    for step in (0, 1, 2, 4, 6, 8):
        forecaster.record(step, value(step))
    torch.testing.assert_close(forecaster.forecast(11), value(11))


@pytest.mark.parametrize("pattern", ForwardPattern)
@torch.no_grad()
def test_a_skip_adds_each_streams_own_residual(pattern):
    model = Toy(pattern)

    def around_the_middle(step):
        h, e, t = inputs(step)
        before = model.through(model.blocks[:1], h, e, t)
        return before, model.through(model.blocks[1:4], *before, t)

    ((h1, e1), (h2, e2)), ((h, e), _) = around_the_middle(0), around_the_middle(3)
    expected = torch.stack(model.through(model.blocks[4:], h + (h2 - h1), e + (e2 - e1), inputs(3)[2]))
    adapter = BlockAdapter(transformer=model, blocks=model.blocks, forward_pattern=pattern)
    cache_dit.enable_cache(adapter, eager(max_warmup_steps=1, Bn_compute_blocks=1))
    model(*inputs(0))
    torch.testing.assert_close(model(*inputs(3)), expected)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({}, "Steps"),
        ({"enable_separate_cfg": False, "num_inference_steps": 4}, "Steps"),
        ({"enable_separate_cfg": False, "speedup": 2}, "Steps"),
        ({"enable_separate_cfg": False}, "DBCache_F8B0_W8I1M0MC0_R0.08_CFG0_T0O0"),
        ({"calibrator_config": Taylor()}, "DBCache_F8B0_W8I1M0MC0_R0.08_CFG0_T1O1"),
        ({"params_modifiers": ParamsModifier(max_warmup_steps=3)}, "DBCache_F8B0_W3I1M0MC0_R0.08_CFG0_T0O0"),
        (
            {"Fn_compute_blocks": 2, "enable_taylorseer": True, "taylorseer_order": 2},
            "DBCache_F2B0_W8I1M0MC0_R0.08_CFG0_T1O2",
        ),
        ({"cache_type": cache_dit.DBPrune}, "DBPrune_F8B0_W8I1M0MC0_R0.08_P0.0_T0O0"),
        ({"attention_backend": "native", "quantize_config": None}, ""),
    ],
)
def test_which_policy_a_call_gets(options, label):
    pipe = cache_dit.enable_cache(load("flux"), **options)
    reference.generate(pipe, 0, 2)
    assert cache_dit.strify(pipe).partition("_X")[0] == label


def test_a_keyword_is_deprecated_at_the_callers_line():
    with pytest.warns(DeprecationWarning, match="Fn_compute_blocks") as caught:
        cache_dit.enable_cache(Toy(), Fn_compute_blocks=1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize_config": {"quant_type": "svdq_int4_r32"}}, ValueError, "svdq_int4_r32"),
        ({"parallelism_config": cache_dit.ParallelismConfig(tp_size=2)}, ValueError, "needs 2 ranks"),
        ({"parallelism_config": cache_dit.ParallelismConfig(ring_size=2, use_ray=True)}, ValueError, "torchrun"),
        ({"attention_backend": "flash"}, ValueError, "Toy has no set_attention_backend"),
        ({"cache_config": None, "speedup": 2, "calibrator_config": Taylor()}, ValueError, "calibrator_config"),
        ({"cache_config": None, "speedup": 2, "Fn_compute_blocks": 1}, ValueError, "not both"),
        ({"calibrator_config": "taylorseer"}, TypeError, "calibrator_config.*'taylorseer'"),
        ({"calibrator_config": Taylor(calibrator_cache_type="hidden")}, ValueError, "calibrator_cache_type.*'hidden'"),
        ({"calibrator_config": Taylor(calibrator_kwargs={"order": 2})}, TypeError, "calibrator_kwargs 'order'"),
        ({"params_modifiers": [eager()]}, TypeError, "ParamsModifier"),
        ({"cache_config": eager(steps_computation_mask="fast")}, ValueError, "steps_mask.*'fast'"),
        ({"cache_config": eager(steps_computation_policy="statik")}, ValueError, "'statik'"),
        ({"cache_config": eager(cache_dit.DBPruneConfig, non_prune_block_ids=[-1])}, ValueError, "non_prune_block_ids"),
        ({"non_prune_block_ids": [1]}, ValueError, "needs cache_type=DBPrune"),
    ],
)
def test_a_refusal_leaves_the_earlier_cache(options, error, message):
    model = cache_dit.enable_cache(Toy(), eager())
    with pytest.raises(error, match=message):
        cache_dit.enable_cache(model, **{"cache_config": eager(max_warmup_steps=3)} | options)
    assert trace(model, 3) == "110"


def test_names_out_of_scope_import_and_say_what_to_use():
    from cache_dit import layerwise_offload, load

    with pytest.raises(ValueError, match=r"load is not supported; .*torchao"):
        load(Toy(), "svdquant.safetensors")
    with pytest.raises(ValueError, match="enable_group_offload"):
        layerwise_offload(Toy())


def test_bad_adapters():
    model, other = Toy(), Toy()
    for fields, error, message in [
        ({"transformer": None}, TypeError, "needs a pipe"),
        ({"blocks": other.blocks}, ValueError, "no part of its Toy"),
        ({"blocks": list(model.blocks)}, TypeError, "must be a ModuleList"),
        ({"forward_pattern": [model.pattern] * 2}, ValueError, "2 entries for 1 stacks"),
        ({"forward_pattern": "Pattern_2"}, TypeError, "must be a ForwardPattern"),
        ({"transformer": [model, other], "blocks": model.blocks}, ValueError, "each of the 2 transformers"),
        ({"pipe": load("flux")}, ValueError, "not the pipe's transformer"),
    ]:
        with pytest.raises(error, match=message):
            cache_dit.enable_cache(BlockAdapter(**{"transformer": model} | fields), eager())


def test_stacks_of_one_list_decide_apart_and_the_adapters_modifiers_win(caplog):
    model = Toy(length=6)
    own = [ParamsModifier(DBCacheConfig().reset(max_warmup_steps=n)) for n in (1, 3, 5)]
    adapter = BlockAdapter(transformer=model, blocks=[model.blocks[:3], model.blocks[3:]], params_modifiers=own)
    cache_dit.enable_cache(adapter, eager(), params_modifiers=ParamsModifier(eager()))
    assert trace(model, 4, watched=2) == "1000" and "no stack of blocks to apply to" in caplog.text
    cache_dit.refresh_context(model)
    assert trace(model, 4, watched=5) == "1110"


def test_a_second_transformer_is_cached_only_if_the_adapter_names_it():
    pipe = load("wan")
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    pipe.register_to_config(boundary_ratio=0.8)
    for models, skipped in (([pipe.transformer, pipe.transformer_2], [[2], [2]]), ([pipe.transformer], [[2], []])):
        adapter = BlockAdapter(pipe, models, [model.blocks for model in models], forward_pattern=cache_dit.Pattern_2)
        cache_dit.enable_cache(adapter, eager())
        reference.generate(pipe, 0, 6)
        assert [stats.cached_steps for stats in cache_dit.summary(adapter)] == skipped


def test_a_registered_adapter_is_used(monkeypatch):
    monkeypatch.setattr(BlockAdapterRegister, "_builders", {})
    assert BlockAdapterRegister.is_supported("FluxPipeline") and not BlockAdapterRegister.is_supported(nn.Linear(2, 2))
    assert cache_dit.get_adapter(nn.Linear(2, 2)) is None and cache_dit.get_adapter(Toy()).blocks_name == [["blocks"]]

    @BlockAdapterRegister.register("Toy")
    def first_three(pipe, **kwargs):
        return BlockAdapter(pipe, pipe.transformer, pipe.transformer.blocks[:3], **kwargs)

    model = cache_dit.enable_cache(Toy(), eager())
    assert trace(model, 3, watched=2) == "110" and model.blocks[3].runs == 3
    assert cache_dit.supported_pipelines()[1][-1] == "Toy"


def test_a_patch_functor_runs_once_on_diffusers_classes(caplog):
    class Counting(cache_dit.PatchFunctor):
        def _apply(self, transformer, **kwargs):
            patched.append(transformer)
            transformer._is_patched = True
            return transformer

    patched, model = [], load("flux").transformer
    for transformer in (model, model, Toy()):
        BlockAdapter(transformer=transformer, patch_functor=Counting())
    assert patched == [model] and "Counting is not applied" in caplog.text


def test_refreshing_a_pipeline_or_an_uncached_model_only_warns(caplog):
    pipe = cache_dit.enable_cache(load("flux"), eager())
    for target in (pipe, pipe.transformer, Toy(), None):
        cache_dit.refresh_context(target, max_warmup_steps=4)
    assert caplog.text.count("refresh_context does nothing") == 4 and counted(pipe, steps=4)[1] == 2


def test_a_refresh_sets_the_step_count_of_the_default_cache_and_a_bad_one_changes_nothing():
    model = cache_dit.enable_cache(Toy(), speedup=2)
    cache_dit.refresh_context(model, num_inference_steps=12)
    assert trace(model, 12, watched=0).count("1") == 6
    cache_dit.refresh_context(model, cache_config=eager())
    with pytest.raises(ValueError, match="Toy has 5"):
        cache_dit.refresh_context(model, Fn_compute_blocks=6)
    with pytest.raises(TypeError, match="did you mean 'num_inference_steps'"):
        cache_dit.refresh_context(model, num_steps=6)
    assert trace(model, 14) == "11" + "0" * 10 + "11"


def test_labels():
    model, mask = Toy(), {"steps_computation_mask": [1, 1, 0, 0], "num_inference_steps": 4}
    assert cache_dit.strify(model) == cache_dit.strify(None) == ""
    cache_dit.enable_cache(model, eager(**mask), Taylor(taylorseer_order=2))
    assert cache_dit.strify(model) == "DBCache_F1B0_W2I1M0MC0_R1.0_SCM1100_dynamic_N4_T1O2"
    trace(model, 4)
    report = cache_dit.summary(model)
    labels = {cache_dit.strify(each) for each in (model, report, report[-1])}
    assert labels == {"DBCache_F1B0_W2I1M0MC0_R1.0_SCM1100_dynamic_N4_CFG0_T1O2_S2"}
    assert cache_dit.strify({"Fn_compute_blocks": 1, "enable_foca": True}) == "DBCache_F1B0_W8I1M0MC0_R0.08_FoCa"
    kinds = [cache_dit.cache_type(name) for name in ("dual_block_cache", "DBP", "other")]
    assert kinds == [cache_dit.DBCache, cache_dit.DBPrune, cache_dit.NONE]


def test_a_pipeline_keeps_these_settings_in_a_copy():
    pipe = cache_dit.enable_cache(load("flux"), eager(cache_dit.DBPruneConfig), Taylor())
    assert counted(pickle.loads(pickle.dumps(pipe)), steps=3)[1] == 2


def test_the_attention_backend_is_set_on_that_model_alone():
    pipe, other = load("flux"), load("flux")
    cache_dit.enable_cache(pipe, eager(), attention_backend="_native_math")
    backends = [each.transformer.transformer_blocks[0].attn.processor._attention_backend for each in (pipe, other)]
    assert backends == ["_native_math", None] and counted(pipe, steps=3)[1] == 2
    with pytest.raises(ValueError, match="flesh"):
        cache_dit.set_attn_backend(pipe, "flesh")


def test_compile_configs_set_torchs_options():
    dynamo, inductor = torch._dynamo.config, torch._inductor.config
    saved = [(config, config.get_config_copy()) for config in (dynamo, inductor)]
    try:
        cache_dit.set_compile_configs(descent_tuning=False, capture_scalar_outputs=True)
        assert (dynamo.cache_size_limit, dynamo.capture_scalar_outputs, inductor.epilogue_fusion) == (1024, True, True)
        cache_dit.set_compile_configs(cuda_graphs=True)
        assert inductor.coordinate_descent_tuning and inductor.triton.cudagraphs and not inductor.epilogue_fusion
    finally:
        for config, before in saved:
            config.load_config(
                {name: before[name] for name, now in config.get_config_copy().items() if now != before[name]}
            )
