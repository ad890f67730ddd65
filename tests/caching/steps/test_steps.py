"""The default policy, through stock pipelines and in a user's own loop."""

import pytest
import torch

import cache_dit
from benchmarks.models import reference
from tests.support.cases import counted, load, replay, transformer_calls
from tests.support.loops import Pipeline, notes

CALLS_PER_STEP = {"flux": 1, "wan": 2, "pixart": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS_PER_STEP)
def test_the_default_halves_the_work_and_beats_fewer_steps_whatever_the_guidance(name):
    pipe = load(name)
    exact, fewer = (reference.generate(pipe, 0, steps, batch=2) for steps in (20, 10))
    assert cache_dit.enable_cache(pipe) is pipe
    cached, work = counted(pipe, steps=20, batch=2)
    assert work == 10 * CALLS_PER_STEP[name]
    assert reference.psnr(exact, cached) > reference.psnr(exact, fewer)
    (stats,) = cache_dit.summary(pipe)
    assert (stats.steps, len(stats.computed_steps), stats.speedup, stats.notes) == (20, 10, 2, [])


@pytest.mark.parametrize("name", CALLS_PER_STEP)
def test_a_cache_that_never_skips_equals_no_cache(name):
    pipe = load(name)
    exact = reference.generate(pipe, 0, 5)
    assert reference.generate(cache_dit.enable_cache(pipe, speedup=1), 0, 5).equal(exact)


@pytest.mark.parametrize(("steps", "speedup"), [(3, 3), (4, 2), (7, 3), (10, 2.5), (28, 3), (30, 10)])
def test_the_dial_computes_the_floor_of_steps_over_speedup(steps, speedup):
    pipe = cache_dit.enable_cache(load("flux"), speedup=speedup)
    picture, work = counted(pipe, steps=steps)
    assert work == steps // speedup
    assert picture.isfinite().all()


def test_few_steps_run_exactly_and_say_why_once(caplog):
    pipe = load("flux")
    exact = reference.generate(pipe, 0, 8)
    cache_dit.enable_cache(pipe)
    assert all(reference.generate(pipe, 0, 8).equal(exact) for _ in range(2))
    (said,) = [record.message for record in caplog.records if record.name == "cache_dit"]
    assert "distilled" in said


def test_a_weak_img2img_is_told_about_its_strength():
    pipe = cache_dit.enable_cache(Pipeline())
    pipe(30, start=24)
    assert "`strength`" in notes(pipe) and "distilled" not in notes(pipe)


def test_the_saving_fades_between_20_and_8_steps():
    pipe = cache_dit.enable_cache(load("flux"))
    shares = [counted(pipe, steps=steps)[1] / steps for steps in (8, 12, 16, 20)]
    assert shares[0] == 1 > shares[1] > shares[2] > shares[3] == 0.5


def test_the_summary_names_the_steps_that_really_ran():
    pipe, ran, done = cache_dit.enable_cache(load("flux"), speedup=3), [], []
    pipe.transformer.proj_out.register_forward_hook(lambda *_: ran.append(pipe.scheduler.step_index or 0))
    reference.generate(pipe, 0, 12)
    for target in (pipe, pipe.transformer):
        (stats,) = cache_dit.summary(target)
        done.append((stats.computed_steps, sorted(stats.computed_steps + stats.cached_steps)))
    assert done == [(ran, list(range(12)))] * 2
    assert "computed 4 of 12 steps, 67% of the work saved" in repr(cache_dit.summary(pipe))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flag"), [("flux", None), ("pixart", False), ("wan", True), ("wan", None)])
def test_a_bare_transformer_skips_in_the_users_loop_and_restarts_after_it(name, flag):
    pipe = load(name)
    calls = transformer_calls(pipe, 12)
    exact, _ = replay(pipe.transformer, calls)
    model = cache_dit.enable_cache(pipe.transformer, speedup=2, num_inference_steps=12, enable_separate_cfg=flag)
    assert model is pipe.transformer
    outputs, trace = replay(model, calls)
    assert trace.count("1") == 6 * CALLS_PER_STEP[name]
    assert trace == "".join(digit * CALLS_PER_STEP[name] for digit in trace[:: CALLS_PER_STEP[name]])
    assert (outputs - exact).norm() < 0.25 * exact.norm()
    assert outputs[: trace.index("0")].equal(exact[: trace.index("0")])  # later computed outputs include a repayment
    assert replay(model, calls)[0].equal(outputs)


def test_a_bare_transformer_with_no_step_count_runs_exactly_and_says_why(caplog):
    pipe = load("flux")
    calls = transformer_calls(pipe, 10)
    exact, _ = replay(pipe.transformer, calls)
    assert replay(cache_dit.enable_cache(pipe.transformer, speedup=2), calls)[0].equal(exact)
    assert caplog.text.count("num_inference_steps") == 1


def test_calls_that_need_gradients_are_exact(caplog):
    pipe = load("flux")
    calls = transformer_calls(pipe, 4)
    model = cache_dit.enable_cache(pipe.transformer, speedup=4, num_inference_steps=4)
    for args, kwargs in calls:
        latents = kwargs["hidden_states"].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(model(*args, **kwargs | {"hidden_states": latents})[0].sum(), latents)
        assert gradient.any()
    assert "gradients" in caplog.text
