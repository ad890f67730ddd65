"""Settings for one request: `override`, lists of plans, config files and `refresh_context`."""

import asyncio
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cache_dit
from cache_dit import BlockAdapter, DBCacheConfig, DBPruneConfig, TaylorSeerCalibratorConfig
from tests.support.loops import POLICIES, Field, Pipeline, each_policy, notes, sample, sample_with

SETTINGS = POLICIES | {
    "prune": {"cache_config": DBPruneConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.5)},
    "taylorseer": POLICIES["blocks"] | {"calibrator_config": TaylorSeerCalibratorConfig()},
}


def computed(target):
    return len(cache_dit.summary(target, logging=False)[-1].computed_steps)


def cached(**settings):
    return cache_dit.enable_cache(Pipeline(), **settings)


@pytest.fixture(scope="module")
def plans():
    return [cache_dit.calibrate(Pipeline(), lambda pipe, n=n: pipe(n), speedup=3, cost=4) for n in (12, 18)]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_an_override_equals_enabling_with_its_settings(settings):
    pipe, model = cached(speedup=3), cache_dit.enable_cache(Field(), speedup=3, num_inference_steps=12)
    own = pipe(12), sample(model, 12)
    with cache_dit.override(**settings):
        assert pipe(12).equal(cached(**settings)(12)) and cache_dit.summary(pipe)[-1].speedup > 1
        inside = pipe(12), sample(model, 12)
    assert inside[0].equal(cached(**settings)(12)) and not inside[0].equal(own[0])
    assert inside[1].equal(sample(cache_dit.enable_cache(Field(), num_inference_steps=12, **settings), 12))
    assert pipe(12).equal(own[0]) and sample(model, 12).equal(own[1])


@each_policy
def test_overrides_nest_and_1_is_exact(policy):
    pipe, model = cached(**policy), cache_dit.enable_cache(Field(), **policy)
    with cache_dit.override(speedup=4, num_inference_steps=24):
        with pytest.raises(KeyError), cache_dit.override(speedup=1):
            assert pipe(24).equal(Pipeline()(24)) and sample(model, 24).equal(sample(Field(), 24))
            raise KeyError
        pipe(24)
        with cache_dit.override(speedup=3):
            sample(model, 24)
    assert (computed(pipe), computed(model)) == (6, 8)


def test_an_override_stays_in_its_thread_or_task():
    together = threading.Barrier(2, timeout=60)

    def request(speedup):
        pipe = cached(speedup=2)
        with cache_dit.override(speedup=speedup):
            together.wait()
            pipe(24)
            together.wait()
        return computed(pipe)

    async def task(speedup):
        pipe = cached(speedup=2)
        with cache_dit.override(speedup=speedup):
            await asyncio.sleep(0)
            pipe(24)
            await asyncio.sleep(0)
        return computed(pipe)

    async def tasks():
        return await asyncio.gather(task(3), task(4))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(request, (3, 4))) == asyncio.run(tasks()) == [8, 6]


def test_an_override_that_reaches_no_cache_says_so(caplog, monkeypatch):
    monkeypatch.setattr(cache_dit.api, "_notes", cache_dit.logger.Notes())
    with cache_dit.override(speedup=2), cache_dit.override(speedup=3):
        cached()(12)
    assert not caplog.text
    with cache_dit.override(speedup=3):
        Pipeline()(12)
    assert "override had no effect" in caplog.text


def test_an_override_around_each_step_runs_exactly_and_says_why():
    model = cache_dit.enable_cache(Field(), num_inference_steps=12)

    def call(*args):
        with cache_dit.override(speedup=3):
            return model(*args)

    assert sample(call, 12).equal(sample(Field(), 12)) and "an override of its own" in notes(model)


def test_calibration_ignores_an_override(plans):
    with cache_dit.override(speedup=1):
        assert cache_dit.calibrate(Pipeline(), lambda pipe: pipe(12), speedup=3, cost=4) == plans[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "speedup or a cache_config"),
        ({"speed_up": 2}, "did you mean 'speedup'"),
        ({"speedup": 2, "attention_backend": "flash"}, "attention_backend.*enable_cache"),
        ({"speedup": 0.5}, "speedup.*0.5"),
        ({"cache_config": 3}, "speedup="),
        ({"cache_config": []}, "empty list"),
        ({"cache_config": ["plan.json"]}, "Plan.load.*'plan.json'"),
        ({"cache_config": DBCacheConfig(), "speedup": 2}, "not both"),
        ({"cache_config": DBCacheConfig(max_warmup_steps=-1)}, "max_warmup_steps.*-1"),
        ({"speedup": 2, "num_inference_steps": 0}, "num_inference_steps.*0"),
    ],
)
def test_a_bad_override_is_refused_before_the_block(settings, message):
    with pytest.raises((TypeError, ValueError), match=message), cache_dit.override(**settings):
        pytest.fail("the block ran")


def test_each_call_gets_the_plan_that_fits_or_else_a_profile(plans, caplog):
    pipe = cached(cache_config=plans)
    assert all(pipe(plan.steps).equal(cached(cache_config=plan)(plan.steps)) for plan in plans)
    for steps in (15, 21):
        assert any(pipe(steps).equal(cached(cache_config=plan)(steps)) for plan in plans)
        assert computed(pipe) == steps // 3
    assert not caplog.text


def test_without_a_profile_a_call_that_no_plan_fits_gets_the_dial(plans, caplog):
    pipe = cached(cache_config=[dataclasses.replace(plan, profile=None) for plan in plans])  # as in format 1
    assert all(pipe(steps).equal(cached(speedup=3)(steps)) for steps in (15, 21))
    assert caplog.text.count("None of the 2 plans fits") == 1 and "None of" in notes(pipe)


def test_the_dial_loads_in_every_form(tmp_path):
    (tmp_path / "a.yaml").write_text("cache_config:\r\n  speedup: 3\r\n")
    (tmp_path / "b.json").write_text(json.dumps({"speedup": 3.0}))
    expected = cached(speedup=3)(12)
    for source in (tmp_path / "a.yaml", str(tmp_path / "b.json"), {"cache_config": {"speedup": 3}}):
        assert cached(**cache_dit.load_configs(source))(12).equal(expected)
        assert cached(**cache_dit.load_options(source))(12).equal(expected)
        assert cache_dit.enable_cache(Pipeline(), *cache_dit.load_configs(source, False))(12).equal(expected)
    model = cache_dit.enable_cache(Field(), **cache_dit.load_configs({"speedup": 3, "num_inference_steps": 12}))
    sample(model, 12)
    assert computed(model) == 4
    with cache_dit.override(**cache_dit.load_configs({"speedup": 2})):
        sample(model, 12)
    assert computed(model) == 6
    cache_dit.refresh_context(model, **cache_dit.load_configs({"speedup": 4, "num_inference_steps": 20}))
    sample(model, 20)
    assert computed(model) == 5


def test_a_plans_path_is_relative_to_the_file(plans, tmp_path, monkeypatch):
    (folder := tmp_path / "server").mkdir()
    monkeypatch.chdir(tmp_path)
    for plan in plans:
        plan.save(folder / f"{plan.steps}.json")
    for text, expected in ("12.json", plans[0]), ("[12.json, 18.json]", plans):
        (folder / "cache.yaml").write_text(f"cache_config:\n  plan: {text}\n")
        assert cache_dit.load_configs("server/cache.yaml")["cache_config"] == expected
        assert cache_dit.load_cache_config("server/cache.yaml") == (expected, None)
    assert cache_dit.load_options({"plan": "server/18.json"}) == {"cache_config": plans[1]}
    with pytest.raises(FileNotFoundError, match=r"12\.json"):
        cache_dit.load_configs({"plan": "12.json"})


def test_a_plan_with_a_key_given_twice_is_refused(plans, tmp_path):
    plans[0].save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace('"speedup"', '"speedup": 2, "speedup"'))
    with pytest.raises(ValueError, match=r"plan\.json: the key 'speedup' is given 2 times"):
        cache_dit.Plan.load(path)


@each_policy
def test_a_refresh_turns_any_cache_into_the_dial(policy):
    model, pipe = cache_dit.enable_cache(Field(), **policy), cached(**policy)
    sample(model, 24, stop=3)
    cache_dit.refresh_context(model, num_inference_steps=24, speedup=3)
    cache_dit.refresh_context(pipe, speedup=4)
    assert sample(model, 24).equal(sample(cache_dit.enable_cache(Field(), speedup=3, num_inference_steps=24), 24))
    assert pipe(24).equal(cached(speedup=4)(24))


def test_the_servers_own_refreshes_keep_the_dial():
    model = cache_dit.enable_cache(Field(), **cache_dit.load_configs({"speedup": 3}))
    sglang = DBCacheConfig().reset(num_inference_steps=18, steps_computation_mask=None, steps_computation_policy="none")
    for refresh, steps in ({"num_inference_steps": 12, "verbose": True}, 12), ({"cache_config": sglang}, 18):
        cache_dit.refresh_context(model, **refresh)
        sample(model, steps)
        assert computed(model) == steps // 3
    for bad in {"speedup": 0}, {"speedup": 2, "max_warmup_steps": 2}, {"speedup": 2, "cache_config": DBCacheConfig()}:
        with pytest.raises(ValueError, match="speedup"):
            cache_dit.refresh_context(model, **bad)
    sample(model, 18)
    assert computed(model) == 6


@pytest.mark.parametrize(
    ("refresh", "count"),
    [
        ({"enable_separate_cfg": False, "num_inference_steps": 12}, 6),
        ({"enable_separate_cfg": False, "num_inference_steps": 12, "speedup": 3}, 4),
        ({"cache_config": DBCacheConfig().reset(num_inference_steps=12), "speedup": 3}, 4),
        ({"cache_config": DBCacheConfig(cache_type=cache_dit.CacheType.NONE)}, 12),
    ],
)
def test_a_refresh_reads_its_settings_as_enable_cache_does(refresh, count):
    pipe = Pipeline()
    cache_dit.enable_cache(pipe.transformer, speedup=2)
    cache_dit.refresh_context(pipe, **refresh)
    pipe(12)
    assert (computed(pipe), cache_dit.summary(pipe)[0].notes) == (count, [])


def test_a_refresh_refuses_what_it_cannot_take():
    with pytest.raises(TypeError, match="did you mean 'speedup'"):
        cache_dit.refresh_context(cached(), speedupp=3)
    with pytest.raises(TypeError, match=r"expected a pipeline.*got str"):
        cache_dit.refresh_context("flux", speedup=3)


def test_a_plan_file_is_no_settings_file(plans, tmp_path):
    plans[0].save(tmp_path / "plan.json")
    with pytest.raises(ValueError, match="this is a plan"):
        cache_dit.load_configs(tmp_path / "plan.json")


def test_a_refresh_keeps_the_scheduler_and_takes_plans(plans):
    scheduler = Pipeline().scheduler
    model = cache_dit.enable_cache(Field(), scheduler=scheduler)
    cache_dit.refresh_context(model, cache_config=plans)
    assert sample_with(model, scheduler, 18).equal(cached(cache_config=plans[1])(18))


def test_a_refresh_reaches_each_transformer_of_an_adapter(caplog):
    models = [Field(), Field()]
    adapter = cache_dit.enable_cache(BlockAdapter(None, models, [m.blocks for m in models]), **POLICIES["blocks"])
    cache_dit.refresh_context(adapter, num_inference_steps=12, max_warmup_steps=11)
    for model in models:
        sample(model, 12)
    assert [computed(model) for model in models] == [11, 11] and not caplog.text


def test_keywords_are_those_of_the_manual():
    pipe = Pipeline()
    assert cache_dit.enable_cache(pipe=pipe, speedup=3) is pipe
    pipe(12)
    with pytest.warns(UserWarning, match="'loging'; did you mean 'logging'"):
        assert len(cache_dit.summary(pipe, loging=False)[0].computed_steps) == 4
