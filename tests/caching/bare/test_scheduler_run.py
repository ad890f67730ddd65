"""A bare model that has been given its loop's scheduler."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.models import reference
from tests.support.cases import load
from tests.support.loops import TEXTS, Field, Pipeline, each_policy, notes, sample, sample_with, work

SCHEDULERS = {
    "flow": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "heun": lambda: diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0),
    "ddim": lambda: diffusers.DDIMScheduler(clip_sample=False),
    "dpm": diffusers.DPMSolverMultistepScheduler,
    "pndm": lambda: diffusers.PNDMScheduler(skip_prk_steps=True),
    "lcm": diffusers.LCMScheduler,
}
flow = SCHEDULERS["flow"]


def cached(scheduler, **policy):
    return cache_dit.enable_cache(Field(), scheduler=scheduler, **policy)


@each_policy
@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_it_equals_the_pipeline_at_any_step_count_whatever_ran_before(policy, make):
    scheduler, pipe = make(), cache_dit.enable_cache(Pipeline(make()), **policy)
    model = cached(scheduler, **policy)
    for before, steps in [({"steps": 1}, 12), ({"steps": 9, "stop": 1}, 9), ({"steps": 9, "stop": 4}, 10)]:
        sample_with(model, scheduler, **before)
        torch.manual_seed(0)
        expected = pipe(steps)
        torch.manual_seed(0)
        assert sample_with(model, scheduler, steps).equal(expected)
        ours, theirs = cache_dit.summary(model)[-1], cache_dit.summary(pipe)[-1]
        assert (ours.cached_steps, ours.notes) == (theirs.cached_steps, theirs.notes) and ours.cached_steps


@pytest.mark.parametrize("stop", [1, 5, None])
def test_a_scheduler_with_no_state_needs_no_new_timesteps(stop):
    scheduler = SCHEDULERS["ddim"]()
    model = cached(scheduler, speedup=2)
    expected = sample_with(model, scheduler, 10)
    scheduler.set_timesteps = lambda steps: None
    sample_with(model, scheduler, 10, stop=stop)
    assert sample_with(model, scheduler, 10).equal(expected)


def test_a_loop_may_start_in_the_middle():
    scheduler = flow()
    pipe = cache_dit.enable_cache(Pipeline(flow()), speedup=2)
    assert sample_with(cached(scheduler, speedup=2), scheduler, 20, start=8).equal(pipe(20, start=8))


@pytest.mark.parametrize("stop", range(1, 10))
def test_a_direct_call_after_an_aborted_loop_is_exact(stop):
    scheduler, call = flow(), (torch.randn(2, 3, 3, 8, 8), torch.full((2,), 5.0), TEXTS[0])
    model = cached(scheduler, speedup=2.5)
    sample_with(model, scheduler, 10, stop=stop)
    assert model(*call)[0].equal(Field()(*call)[0])


@each_policy
def test_a_loop_that_does_not_step_it_runs_exactly_and_says_why(policy):
    scheduler = flow()
    model = cached(scheduler, **policy)
    assert sample_with(model, copy.deepcopy(scheduler), 10).equal(sample_with(Field(), flow(), 10))
    assert "does not step the scheduler" in notes(model) and cache_dit.summary(model)[-1].steps == 10
    assert sample(model, 6).equal(sample(Field(), 6))
    sample_with(model, scheduler, 10)
    assert not notes(model) and cache_dit.summary(model)[-1].cached_steps


def test_steps_that_another_thread_has_taken_are_not_forecast_over():
    scheduler, x = flow(), torch.randn(2, 8)
    model = cached(scheduler, speedup=3)
    scheduler.set_timesteps(18)

    def step(t):
        output = model(x, t, TEXTS[0])[0]
        assert output.equal(Field()(x, t, TEXTS[0])[0])
        return scheduler.step(output, t, x)[0]

    with ThreadPoolExecutor(1) as pool:
        for index, t in enumerate(scheduler.timesteps):
            x = pool.submit(step, t).result() if index % 2 else step(t)
    assert "begin again" in notes(model)


@pytest.mark.parametrize("sharded", [False, True])
def test_timesteps_may_tie(sharded):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=30.0)
    model = cached(scheduler, speedup=2)
    model._is_parallelized = sharded
    sample_with(lambda x, t, text: model(x, t.bfloat16(), text), scheduler, 40)
    assert (cache_dit.summary(model)[0].steps, work(model), notes(model)) == (40, 40, "")


def test_two_models_share_a_scheduler(caplog):
    scheduler = flow()
    high, low = cached(scheduler, speedup=2), cached(scheduler, speedup=2)
    result = sample_with(lambda x, t, text: (high if t[0] > 800 else low)(x, t, text), scheduler, 30)
    exact = sample_with(Field(), flow(), 30)
    assert (result - exact).norm() < 0.02 * exact.norm() and work(high) + work(low) < 36 and not caplog.text


def test_the_scheduler_is_given_back():
    scheduler = flow()
    kind, before = type(scheduler), sorted(vars(scheduler))
    model = cached(scheduler)
    assert type(scheduler) is not kind
    assert type(copy.copy(scheduler)) is type(pickle.loads(pickle.dumps(scheduler))) is kind
    cache_dit.disable_cache(model)
    assert type(scheduler) is kind and sorted(vars(scheduler)) == before
    cache_dit.enable_cache(model, scheduler=scheduler)
    sample_with(model, scheduler, 10, stop=3)
    alive = weakref.ref(model)
    del model
    assert alive() is None
    gc.collect()
    assert type(scheduler) is kind


def test_a_bad_scheduler_is_refused():
    with pytest.raises(TypeError, match=r"scheduler must be.*'euler'"):
        cached("euler")
    with pytest.raises(TypeError, match="scheduler must be"):
        cached(diffusers.DDIMScheduler)
    with pytest.raises(ValueError, match=r"pipe\.scheduler"):
        cache_dit.enable_cache(Pipeline(flow()), scheduler=flow())


def test_calibrate_gives_the_pipelines_plan(caplog):
    scheduler, pipe = flow(), Pipeline(flow())
    plan = cache_dit.calibrate(pipe, lambda pipe: pipe(12), speedup=3, cost=4)
    for model, more in (Field(), {"scheduler": scheduler}), (cached(scheduler), {}):
        assert cache_dit.calibrate(model, lambda model: sample_with(model, scheduler, 12), 3, cost=4, **more) == plan
    assert sample_with(model, scheduler, 20).equal(sample_with(cached(scheduler), scheduler, 20))
    result = sample_with(cached(scheduler, cache_config=plan), scheduler, 12)
    assert result.equal(cache_dit.enable_cache(pipe, plan)(12)) and "plan" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
def test_a_trained_model_equals_its_pipeline(name):
    expected, pipe = reference.generate(cache_dit.enable_cache(load(name), speedup=3), 0, 20), load(name)
    cache_dit.enable_cache(pipe.transformer, speedup=3, scheduler=pipe.scheduler)
    assert reference.generate(pipe, 0, 20).equal(expected)


class Previewing(Pipeline):
    def __call__(self, steps, before=(), after=(), rows=slice(None)):
        x = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        self.scheduler.set_timesteps(steps)
        for step, t in enumerate(self.scheduler.timesteps):
            output, earlier = self.transformer(x, t, TEXTS[0])[0], x
            for real in [False] * (step in before) + [True] + [False] * (step in after):
                if real:
                    x = self.scheduler.step(output, t, earlier)[0]
                else:
                    self.scheduler.step(output[rows], int(t), earlier[rows])
        return x


@each_policy
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "previews",
    [{"before": range(12)}, {"before": [11]}, {"after": [0, 5, 11]}, {"before": [0, 4, 11], "rows": slice(1)}],
    ids=["always", "last", "after", "one sample"],
)
def test_a_second_step_for_a_preview_changes_nothing(policy, bare, previews):
    pipe = Previewing(SCHEDULERS["ddim"]())
    target = cache_dit.enable_cache(pipe.transformer if bare else pipe, scheduler=pipe.scheduler, **policy)
    expected, stats = pipe(12), cache_dit.summary(target)
    assert pipe(12, **previews).equal(expected) and cache_dit.summary(target) == stats and stats[-1].cached_steps


def test_a_finished_loop_holds_no_tensor():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape == (2, 3, 3, 8, 8) for each in gc.get_objects())

    scheduler, before = flow(), tensors()
    model = cached(scheduler, speedup=2)
    sample_with(model, scheduler, 10)
    assert tensors() == before
