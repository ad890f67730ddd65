"""Settings files as people save them."""

import json

import pytest

import cache_dit
from cache_dit import DBCacheConfig, DBPruneConfig, TaylorSeerCalibratorConfig
from cache_dit.caching.steps.dial import Dial

CLEAN = """cache_config:
  Fn_compute_blocks: 1
  residual_diff_threshold: 0.08
  enable_taylorseer: true
  taylorseer_order: 2
"""
FIELDS = {"Fn_compute_blocks": 1, "residual_diff_threshold": 0.08, "enable_taylorseer": True, "taylorseer_order": 2}


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "settings.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / "settings.yaml")

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "# für Flux\n\n" + CLEAN.replace(": 1\n", ": 1  # the probe\n\n"),
        CLEAN.replace("0.08", "8e-2"),
        "{<<: &shared {Fn_compute_blocks: 2, taylorseer_order: 2}, Fn_compute_blocks: 1, enable_taylorseer: on}",
        CLEAN.replace("  ", "\t").replace("true", "True") + "\tcache_type: dbcache",
        CLEAN.partition("\n")[2],
        "\ufeff" + json.dumps({"cache_config": FIELDS}, indent="\t").replace("0.08", "8E-2").replace("\n", "\r\n"),
    ],
)
def test_every_way_of_saving_gives_the_same_settings(saved, text):
    assert cache_dit.load_configs(saved(text)) == {
        "cache_config": DBCacheConfig(Fn_compute_blocks=1),
        "calibrator_config": TaylorSeerCalibratorConfig(enable_encoder_calibrator=False, taylorseer_order=2),
        **dict.fromkeys(["parallelism_config", "attention_backend", "quantize_config"]),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("Fn_", "fn_"), "'fn_compute_blocks'; did you mean 'Fn_compute_blocks'"),
        (CLEAN.replace("cache_config", "cache_cofig"), "did you mean 'cache_config'"),
        (CLEAN + "attention_backed: flash", "did you mean 'attention_backend'"),
        (CLEAN + "max_warmup_steps: 2", "max_warmup_steps must be inside the cache_config section"),
        (CLEAN + "  enable_foca: true", "only one calibrator"),
        (CLEAN + "  cache_type: DBCash", "cache_type.*'DBCash'"),
        (CLEAN + "  steps_computation_mask: fast", "needs num_inference_steps"),
        (CLEAN.replace("0.08", "0,08"), "residual_diff_threshold.*'0,08'"),
        (CLEAN.replace("order: 2", "order: -2"), "taylorseer_order.*-2"),
        ("parallelism_config: {ulyses_size: 2}", "did you mean 'ulysses_size'"),
        ("parallelism_config: {ulysses_size: auto, ring_size: auto}", "only one size"),
        ("quantize_config: {quant_type: svdq_int4_r32}", "svdq_int4_r32"),
        ("quantize_config: {quant_typ: int8_per_row}", "did you mean 'quant_type'"),
        ("compile: maybe", "compile.*'maybe'"),
        ("speedup: 3\nmin_computed_steps: 0", "min_computed_steps.*0"),
        ("cache_config: [1]", "key: value"),
        ("# nothing yet", "holds no"),
        ("a: [", "settings.yaml is not YAML"),
        ("a: !!python/name:len", "settings.yaml is not YAML"),
        (CLEAN + "  Fn_compute_blocks: 2", "settings.yaml: the key 'Fn_compute_blocks' is given 2 times"),
        (CLEAN + CLEAN, "'cache_config' is given 2 times"),
        ('{"speedup": 2, "speedup": 3}', "'speedup' is given 2 times"),
        ("a: [&a0 [1]" + "".join(f", &a{i + 1} [{f'*a{i}, ' * 9}]" for i in range(12)) + "]", "aliases"),
        ("a: [&a0 {b: 1}" + "".join(f", &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}" for i in range(12)) + "]", "aliases"),
        (f"a: [&a {'x' * 10_000}{', *a' * 200}]", "aliases"),
        ("a: &a [*a]", "aliases"),
        (CLEAN + "  speedup: 3", "speedup or Fn_compute_blocks, not both"),
        (CLEAN + "  plan: a.json", "plan or Fn_compute_blocks, not both"),
        ("speedup: 3x", "speedup.*'3x'"),
        ("speedup:", "speedup has no value"),
        ("Speedup: 3", "did you mean 'speedup'"),
        ("plan: []", "plan must be the path"),
        ("plan: 3", "plan must be the path.*3"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"\xff" * 1_000_001, "at most 1 MB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_the_cause(saved, text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cache_dit.load_configs(saved(text))


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.yaml"):
        cache_dit.load_configs(tmp_path / "gone.yaml")
    with pytest.raises(ValueError, match="a path or a dict"):
        cache_dit.load_configs(3)


def test_sections_and_the_smaller_loaders(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    cache = {"cache_type": "DBPrune", "num_inference_steps": 6, "steps_computation_mask": "fast", "enable_dmd": True}
    settings = {
        "cache_config": cache | {"dmd_ridge": "1e-6"},
        "parallelism_config": {"ulysses_size": "auto", "ring_size": 2},
        "attention_backend": "native",
    }
    config, calibrator, parallelism, backend, _ = cache_dit.load_configs(settings, return_dict=False)
    assert config == DBPruneConfig(num_inference_steps=6, steps_computation_mask=[1, 1, 1, 0, 0, 1])
    assert calibrator == cache_dit.DMDCalibratorConfig(dmd_ridge=1e-6)
    assert (parallelism.strify(), backend) == ("Ulysses4_Ring2", "native")
    assert cache_dit.load_cache_config(settings) == (config, calibrator)
    assert settings["cache_config"]["steps_computation_mask"] == "fast"
    assert cache_dit.load_cache_config({"attention_backend": "native"}) == (None, None)
    partial = cache_dit.load_options({"max_warmup_steps": 3}, reset=True)
    assert partial == {"cache_config": DBCacheConfig().reset(max_warmup_steps=3)}


def test_a_file_holds_the_whole_stack(saved):
    text = """
cache_config: {speedup: 3, min_computed_steps: 6}
compile: {mode: max-autotune}
quantize_config: {quant_type: float8_per_row, exclude_layers: [embed]}
attention_backend: auto
"""
    assert cache_dit.load_configs(saved(text)) == {
        "cache_config": Dial(3, 6),
        "calibrator_config": None,
        "parallelism_config": None,
        "attention_backend": "auto",
        "quantize_config": cache_dit.QuantizeConfig(quant_type="float8_per_row", exclude_layers=["embed"]),
        "compile": {"mode": "max-autotune"},
    }
    assert cache_dit.load_quantize_config({"quantize_config": "int8_per_row"}).quant_type == "int8_per_row"
    with pytest.raises(ValueError, match="no place for `compile`"):
        cache_dit.load_configs(saved(text), return_dict=False)
