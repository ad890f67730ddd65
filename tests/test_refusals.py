"""A bad setting is refused by name, and the pipeline stays as it was."""

import pytest

import cache_dit
from cache_dit import DBCacheConfig, LayerCacheConfig
from tests.support.cases import counted, load


@pytest.fixture(scope="module")
def pipe():
    return cache_dit.enable_cache(load("flux"), speedup=4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"speed_up": 2}, TypeError, "'speed_up'.*'speedup'"),
        ({"Speedup": 2}, TypeError, "'Speedup'.*'speedup'"),
        ({"speedup": -2}, ValueError, "speedup.*-2"),
        ({"speedup": 0.5}, ValueError, "speedup.*0.5"),
        ({"speedup": float("nan")}, ValueError, "speedup.*nan"),
        ({"speedup": float("inf")}, ValueError, "speedup.*inf"),
        ({"speedup": "2"}, TypeError, "speedup.*'2'"),
        ({"speedup": True}, TypeError, "speedup.*True"),
        ({"num_inference_steps": 0}, ValueError, "num_inference_steps.*0"),
        ({"num_inference_steps": 2.5}, ValueError, "num_inference_steps.*2.5"),
        ({"offload": "yes"}, ValueError, "offload.*'yes'"),
        ({"cache_config": 3}, TypeError, "speedup="),
        ({"cache_config": DBCacheConfig(), "speedup": 2}, ValueError, "not both"),
        ({"cache_config": DBCacheConfig(Fn_compute_blocks=8, Bn_compute_blocks=5)}, ValueError, "13 blocks.*has 12"),
        ({"cache_config": DBCacheConfig(Fn_compute_blocks=0)}, ValueError, "Fn_compute_blocks.*0"),
        ({"cache_config": DBCacheConfig(residual_diff_threshold=-0.1)}, ValueError, "residual_diff_threshold.*-0.1"),
        ({"cache_config": LayerCacheConfig("transformer_blocks.*.atn")}, ValueError, "'atn'"),
    ],
)
def test_bad_settings(pipe, settings, error, message):
    with pytest.raises(error, match=message):
        cache_dit.enable_cache(pipe, **settings)
    assert counted(pipe, steps=4)[1] == 1


@pytest.mark.parametrize("entry", [cache_dit.enable_cache, cache_dit.disable_cache, cache_dit.reset])
@pytest.mark.parametrize("thing", ["black-forest-labs/FLUX.1-dev", 3, {}, len])
def test_an_object_that_is_no_pipeline_or_module(entry, thing):
    with pytest.raises(TypeError, match=type(thing).__name__):
        entry(thing)


def test_the_callers_config_is_neither_changed_nor_kept():
    config = DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=1.0)
    before = config.as_dict()
    pipe = cache_dit.enable_cache(load("flux"), cache_config=config, num_inference_steps=4)
    assert config.as_dict() == before
    config.max_warmup_steps = 4
    assert counted(pipe, steps=4)[1] == 1
