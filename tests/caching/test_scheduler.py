"""`wrap_scheduler`: the dial inside one request's scheduler."""

import asyncio
import copy
import gc
import inspect
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.models import reference
from tests.support.cases import load
from tests.support.loops import TEXTS, Field, Pipeline
from tests.support.schedulers import DETERMINISTIC, STOCHASTIC, Loop, build, each, error

MODEL = Field()


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)


def ddim():
    return diffusers.DDIMScheduler(clip_sample=False)


each_kind = pytest.mark.parametrize("make", [flow, ddim])  # one counts its steps, and one does not


def noise(seed=0, dtype=torch.float32):
    return torch.randn(2, 3, 3, 8, 8, generator=torch.Generator().manual_seed(seed)).to(dtype)


def guided(x, t):
    cond, uncond = (MODEL(x, t.expand(2), text)[0] for text in TEXTS)
    return 3 * cond - 2 * uncond


def advance(scheduler, x, timesteps):
    for t in timesteps:
        x = scheduler.step(guided(x, t) if scheduler.needs_model else None, t, x).prev_sample
    return x


def generate(scheduler, steps, seed=0):
    scheduler.set_timesteps(steps)
    return advance(scheduler, noise(seed), scheduler.timesteps)


def stats(target):
    (entry,) = cache_dit.summary(target, logging=False)
    return entry


@pytest.mark.slow
@each(DETERMINISTIC + STOCHASTIC)
def test_it_gives_a_cached_pipelines_picture_with_every_scheduler(name, config, options):
    pipe = cache_dit.enable_cache(Loop(build(name, config)), speedup=3)
    own = Loop(cache_dit.wrap_scheduler(build(name, config), speedup=3))
    assert own(13, **options).equal(pipe(13, **options))
    assert own.transformer.calls == pipe.transformer.calls == len(own.scheduler.timesteps) // 3
    assert stats(own.scheduler).computed_steps == stats(pipe).computed_steps


@pytest.mark.parametrize("begin_index", [False, True])
@pytest.mark.parametrize("make", [flow, ddim, diffusers.DPMSolverMultistepScheduler])
def test_img2img_counts_the_steps_that_it_takes(make, begin_index):
    scheduler = cache_dit.wrap_scheduler(make(), speedup=3)
    scheduler.set_timesteps(20)
    if begin_index and hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(7)
    result = advance(scheduler, noise(), scheduler.timesteps[7:])
    assert result.equal(cache_dit.enable_cache(Pipeline(make()), speedup=3)(20, start=7))
    assert (stats(scheduler).steps, len(stats(scheduler).computed_steps)) == (13, 4)


def test_img2img_may_start_at_a_timestep_that_comes_twice():
    def result(begin_index):
        scheduler = cache_dit.wrap_scheduler(diffusers.FlowMatchHeunDiscreteScheduler(), speedup=2)
        scheduler.set_timesteps(10)
        scheduler.set_begin_index(begin_index)
        return advance(scheduler, noise(), scheduler.timesteps[6:]), stats(scheduler).computed_steps

    (told, steps), (sliced, same_steps) = result(6), result(None)
    assert told.equal(sliced) and steps == same_steps and len(steps) == 13 // 2
    pipe = cache_dit.enable_cache(Pipeline(diffusers.FlowMatchHeunDiscreteScheduler()), speedup=2)
    assert pipe(10, start=6).equal(told)


def test_it_passes_for_the_scheduler_and_leaves_that_alone():
    original = ddim()
    before = pickle.dumps(original)
    scheduler = cache_dit.wrap_scheduler(original, speedup=2)
    assert isinstance(scheduler, diffusers.DDIMScheduler) and len(scheduler) == 1000 and "order" in dir(scheduler)
    for method in ("step", "set_timesteps"):
        assert inspect.signature(getattr(scheduler, method)) == inspect.signature(getattr(original, method))
    assert type(scheduler.from_config(scheduler.config)) is diffusers.DDIMScheduler
    scheduler.label = "mine"
    generate(scheduler, 10)
    assert (scheduler.label, scheduler.num_inference_steps, hasattr(scheduler, "step_index")) == ("mine", 10, False)
    assert pickle.dumps(original) == before and type(original) is diffusers.DDIMScheduler
    with pytest.raises(AttributeError, match="needs_model"):
        scheduler.needs_model = True


@each_kind
def test_none_is_refused_where_the_model_is_needed_and_an_output_is_ignored_where_it_is_not(make):
    scheduler, x = cache_dit.wrap_scheduler(make(), speedup=3), noise()
    scheduler.set_timesteps(12)
    for t in scheduler.timesteps:
        if scheduler.needs_model:
            with pytest.raises(ValueError, match="needs_model"):
                scheduler.step(None, t, x)
        output = guided(x, t) if scheduler.needs_model else torch.full_like(x, torch.nan)
        (x, *_) = scheduler.step(model_output=output, timestep=t, sample=x, generator=None, return_dict=False)
    assert x.equal(generate(cache_dit.wrap_scheduler(make(), speedup=3), 12))
    assert scheduler.needs_model  # so a loop that takes skipped steps until then comes to an end


@each_kind
def test_other_arguments_that_are_none_stay_so(make):
    scheduler, x = cache_dit.wrap_scheduler(make(), speedup=3), noise()
    scheduler.set_timesteps(12)
    nones = {
        name: None for name, given in inspect.signature(scheduler.step).parameters.items() if given.default is None
    }
    options = nones | ({"eta": 1.0} if make is ddim else {})
    for t in scheduler.timesteps:
        x = scheduler.step(guided(x, t) if scheduler.needs_model else None, t, x, **options).prev_sample
    assert x.isfinite().all()


@each_kind
def test_set_timesteps_starts_afresh(make):
    scheduler = cache_dit.wrap_scheduler(make(), speedup=3)
    expected = generate(scheduler, 12)
    scheduler.set_timesteps(30)
    advance(scheduler, noise(1), scheduler.timesteps[:8])
    assert generate(scheduler, 12).equal(expected) and stats(scheduler).steps == 12
    assert generate(cache_dit.wrap_scheduler(scheduler, speedup=2), 12).equal(
        generate(cache_dit.wrap_scheduler(make(), speedup=2), 12)
    )


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_goes_on_by_itself(duplicate):
    scheduler = cache_dit.wrap_scheduler(diffusers.DPMSolverMultistepScheduler(), speedup=3)
    expected = generate(duplicate(scheduler), 15)
    scheduler.set_timesteps(15)
    x = advance(scheduler, noise(), scheduler.timesteps[:6])
    for each_one in (duplicate(scheduler), scheduler):
        assert advance(each_one, x, scheduler.timesteps[6:]).equal(expected)


def test_requests_may_take_turns_and_change_threads_and_tasks():
    shared, lengths = flow(), (12, 15, 20)

    async def request(steps, pool):
        scheduler, x = cache_dit.wrap_scheduler(shared, speedup=3), noise(steps)
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            x = await asyncio.get_running_loop().run_in_executor(pool, advance, scheduler, x, [t])
        return x, stats(scheduler).steps

    async def serve():
        with ThreadPoolExecutor(3) as pool:
            return await asyncio.gather(*(request(steps, pool) for steps in lengths))

    for steps, (result, counted) in zip(lengths, asyncio.run(serve()), strict=True):
        assert counted == steps and result.equal(generate(cache_dit.wrap_scheduler(flow(), speedup=3), steps, steps))


def test_a_skipped_step_reads_nothing_on_the_host(monkeypatch):
    scheduler, x = cache_dit.wrap_scheduler(flow(), speedup=4), noise()
    scheduler.set_timesteps(16)
    for t in scheduler.timesteps:
        with monkeypatch.context() as patch:
            for name in () if scheduler.needs_model else ("cpu", "numpy", "tolist", "item", "__bool__", "__float__"):
                patch.setattr(torch.Tensor, name, None)
            x = advance(scheduler, x, [t])
    assert len(stats(scheduler).cached_steps) == 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_request_holds_ten_latents_at_most_and_frees_them_when_it_is_dropped(dtype):
    scheduler, x = cache_dit.wrap_scheduler(flow(), speedup=2), noise(dtype=dtype)
    scheduler.set_timesteps(30)
    advance(scheduler, x, scheduler.timesteps[:20])
    assert x.nbytes < stats(scheduler).bytes_held <= 10 * x.nbytes
    held = weakref.ref(scheduler._request.loop.driver.forecaster)
    gc.disable()
    try:
        del scheduler
        assert held() is None
    finally:
        gc.enable()


@each_kind
@pytest.mark.parametrize("preview", ["again", "one sample", "copy"])
def test_a_preview_costs_nothing(make, preview):
    scheduler, x = cache_dit.wrap_scheduler(make(), speedup=3), noise()
    scheduler.set_timesteps(15)
    for t in scheduler.timesteps:
        output, index = guided(x, t) if scheduler.needs_model else None, getattr(scheduler, "step_index", None)
        if preview == "copy":
            copy.deepcopy(scheduler).step(output, t, x)
        elif preview == "again":
            scheduler.step(output, t, x)
        elif output is not None:
            scheduler.step(output[:1], t, x[:1])
        scheduler._step_index = index
        x = scheduler.step(output, t, x).prev_sample
    plain = cache_dit.wrap_scheduler(make(), speedup=3)
    assert x.equal(generate(plain, 15)) and stats(scheduler) == stats(plain)


@pytest.mark.parametrize(
    ("order", "code"), [([0, 2, 4, 6, 8], "unfollowed_loop"), ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], "repeated_timestep")]
)
def test_a_loop_that_cannot_be_followed_runs_uncached_and_says_why(order, code):
    scheduler, plain, x = cache_dit.wrap_scheduler(ddim(), speedup=1.5), ddim(), noise()
    scheduler.set_timesteps(30), plain.set_timesteps(30)
    for t in plain.timesteps[order]:
        expected = plain.step(guided(x, t), t, x).prev_sample
        x = scheduler.step(guided(x, t), t, x).prev_sample
        torch.testing.assert_close(x, expected)
    assert scheduler.needs_model
    assert stats(scheduler).reasons == [code]


@pytest.mark.parametrize(("skip_prk_steps", "start"), [(True, 1), (True, 2), (False, 3), (False, 4)])
@pytest.mark.parametrize("speedup", [2, 4])
def test_img2img_may_begin_at_either_of_two_equal_timesteps(skip_prk_steps, start, speedup):
    pipe = cache_dit.enable_cache(Pipeline(diffusers.PNDMScheduler(skip_prk_steps=skip_prk_steps)), speedup=speedup)
    scheduler = cache_dit.wrap_scheduler(pipe.scheduler, speedup=speedup)
    scheduler.set_timesteps(20)
    timesteps = scheduler.timesteps[start:]
    assert advance(scheduler, noise(), timesteps).equal(pipe(20, start=start))
    assert len(stats(scheduler).computed_steps) == len(timesteps) // speedup
    scheduler.set_timesteps(20)
    assert advance(scheduler, noise(), timesteps.clone()).isfinite().all()  # copies do not show which of the two
    assert stats(scheduler).cached_steps if start % 2 else stats(scheduler).reasons == ["unfollowed_loop"]


def test_an_output_that_was_not_needed_is_used_if_it_has_gradients():
    scheduler, weight, x = cache_dit.wrap_scheduler(flow(), speedup=3), torch.ones((), requires_grad=True), noise()
    scheduler.set_timesteps(12)
    times = iter(scheduler.timesteps)
    while scheduler.needs_model:
        x = advance(scheduler, x, [next(times)])
    with torch.enable_grad():
        assert scheduler.step(weight * x, next(times), x).prev_sample.requires_grad
    assert stats(scheduler).reasons == ["gradients"]


def test_an_output_with_gradients_runs_uncached():
    scheduler, weight, x = cache_dit.wrap_scheduler(flow(), speedup=3), torch.ones((), requires_grad=True), noise()
    scheduler.set_timesteps(12)
    with torch.enable_grad():
        for t in scheduler.timesteps:
            assert scheduler.needs_model
            x = scheduler.step(weight * torch.ones_like(x), t, x).prev_sample
        x.mean().backward()
    assert weight.grad.item() == pytest.approx(-1) and stats(scheduler).reasons == ["gradients"]


def test_a_plan_gives_the_pipelines_picture():
    pipe = Loop(flow())
    plan = cache_dit.calibrate(pipe, lambda pipe: pipe(12), speedup=3, cost=4)
    for config, settings in ((plan, {}), ([plan, plan], {}), (plan, {"speedup": 2})):
        own = Loop(copy.deepcopy(cache_dit.wrap_scheduler(flow(), config, **settings)))
        assert own(12).equal(cache_dit.enable_cache(pipe, config, **settings)(12)) and not stats(own.scheduler).notes


def test_a_plan_for_a_guided_model_gains_alone_and_gives_the_pipelines_picture_with_the_branches():
    pipe = Pipeline(flow())
    exact, plan = pipe(16), cache_dit.calibrate(pipe, lambda pipe: pipe(16, seed=1), speedup=3, cost=4)
    planned, dial = (generate(cache_dit.wrap_scheduler(flow(), config, speedup=3), 16) for config in (plan, None))
    assert error(planned, exact) < error(dial, exact)
    for steps, form in ((16, list), (22, torch.cat)):
        scheduler, x = cache_dit.wrap_scheduler(flow(), plan), noise()
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            both = scheduler.needs_model and [MODEL(x, t.expand(2), text)[0] for text in TEXTS]
            output, branches = (3 * both[0] - 2 * both[1], form(both)) if both else (None, None)
            x = scheduler.step(output, t, x, branches=branches).prev_sample
        assert x.equal(cache_dit.enable_cache(pipe, plan)(steps))


def test_it_takes_a_least_count_and_overrides():
    scheduler = cache_dit.wrap_scheduler(flow(), speedup=3, min_computed_steps=6)
    for steps, computed in ((4, 4), (12, 6), (30, 10)):
        generate(scheduler, steps)
        assert (len(stats(scheduler).computed_steps), stats(scheduler).notes) == (computed, [])
    with cache_dit.override(speedup=2):
        generate(scheduler, 30)
    assert json.loads(json.dumps(stats(scheduler).to_dict()))["work"] == 15


@pytest.mark.parametrize("entry", ["scheduler", "pipeline", "model"])
def test_an_override_keeps_the_speed_and_the_least_count_unless_it_has_its_own(entry):
    pipe, settings = Pipeline(), {"speedup": 3, "min_computed_steps": 6}
    if entry == "scheduler":
        target = pipe.scheduler = cache_dit.wrap_scheduler(pipe.scheduler, **settings)
    else:
        target = pipe if entry == "pipeline" else pipe.transformer
        cache_dit.enable_cache(target, scheduler=pipe.scheduler, **settings)
    for speedup, least, computed in ((4, None, 6), (4, 1, 4), (None, 2, 5), (None, 7, 7)):
        with cache_dit.override(speedup=speedup, min_computed_steps=least):
            pipe(16)
        assert len(stats(target).computed_steps) == computed


def test_the_step_at_which_the_model_changes_is_computed_and_starts_a_new_history():
    def result(before):
        scheduler, x = cache_dit.wrap_scheduler(flow(), speedup=4, changes_at=[700]), noise()
        scheduler.set_timesteps(24)
        turn = int((scheduler.timesteps >= 700).sum())
        for t in scheduler.timesteps[:turn]:
            scheduler.step(before * x if scheduler.needs_model else None, t, x)
        assert scheduler.needs_model
        x = advance(scheduler, x, scheduler.timesteps[turn:])
        assert len(stats(scheduler).computed_steps) == 6
        return x

    assert result(1).equal(result(-5))


@pytest.mark.parametrize(
    ("arguments", "settings", "kind", "message"),
    [
        (["euler"], {}, TypeError, "scheduler must be.*'euler'"),
        ([diffusers.DDIMScheduler], {}, TypeError, "scheduler must be"),
        ([flow(), 3], {}, TypeError, "write speedup="),
        ([flow(), cache_dit.DBCacheConfig()], {}, TypeError, "cache_config must be a Plan"),
        ([flow()], {"speedup": 0.5}, ValueError, "speedup.*0.5"),
        ([flow()], {"min_computed_steps": 0}, ValueError, "min_computed_steps.*0"),
        ([flow()], {"changes_at": 875}, TypeError, "changes_at.*875"),
        ([flow()], {"changes_at": [float("nan")]}, ValueError, "changes_at.*nan"),
    ],
)
def test_bad_settings_are_refused_by_name(arguments, settings, kind, message):
    with pytest.raises(kind, match=message):
        cache_dit.wrap_scheduler(*arguments, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_a_stock_pipeline_can_step_it(cached):
    expected, pipe = reference.generate(cache_dit.enable_cache(load("flux"), speedup=3), 0, 12), load("flux")
    pipe.scheduler = cache_dit.wrap_scheduler(pipe.scheduler, speedup=3)
    assert reference.generate(cache_dit.enable_cache(pipe) if cached else pipe, 0, 12).equal(expected)
