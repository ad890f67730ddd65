"""What calibration costs, what it refuses, and what it leaves behind. Its fidelity is in test_fidelity.py."""

import itertools

import pytest
import torch

import cache_dit
from benchmarks.models import reference
from tests.support.cases import load


def seeded(seed=1, steps=9, batch=1):
    return lambda pipe: reference.generate(pipe, seed, steps, batch)


@pytest.mark.slow
def test_it_costs_at_most_ten_generations_needs_no_gradients_and_shows_one_bar(capsys):
    pipe, gradients = load("flux"), []
    pipe.set_progress_bar_config(desc="the pipeline's")
    pipe.transformer.register_forward_hook(lambda *_: gradients.append(torch.is_grad_enabled()))
    plan = cache_dit.calibrate(pipe, seeded(steps=12), speedup=2)
    assert 24 < len(gradients) <= 120
    assert not any(gradients)
    assert (plan.speedup, plan.steps, len(plan.computed)) == (2, 12, 6)
    shown = capsys.readouterr().err
    assert "Calibrating: 100%" in shown
    assert "the pipeline's" not in shown


@pytest.mark.slow
def test_a_list_of_runs_is_fitted_together_within_its_cost():
    pipe, runs = load("flux"), [seeded(1), seeded(2, batch=2)]
    with reference.work_meter(pipe.transformer) as work:
        both = cache_dit.calibrate(pipe, runs, speedup=3, cost=4)
    assert work[0] < 4 * 2 * 9 + 0.01
    assert all(both != cache_dit.calibrate(pipe, run, speedup=3, cost=4) for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [None, {"speedup": 2}])
@pytest.mark.parametrize("interrupted_at", [3, 14, None])
def test_the_pipeline_is_left_as_it_was(settings, interrupted_at):
    pipe, calls = load("flux"), itertools.count()
    if settings:
        cache_dit.enable_cache(pipe, **settings)
    before = reference.generate(pipe, 0, 6)

    def state():
        return [(type(part), set(vars(part))) for part in (pipe, pipe.scheduler)], repr(cache_dit.summary(pipe))

    def interrupt(*_):
        if next(calls) == interrupted_at:
            raise KeyboardInterrupt

    expected = state(), dict(pipe._progress_bar_config)
    with pipe.transformer.register_forward_hook(interrupt):
        try:
            cache_dit.calibrate(pipe, seeded(), speedup=3, cost=4)
        except KeyboardInterrupt:
            assert interrupted_at
    assert (state(), pipe._progress_bar_config) == expected
    assert reference.generate(pipe, 0, 6).equal(before)


@pytest.mark.slow
def test_it_returns_the_dials_plan_when_it_cannot_beat_that(tmp_path):
    pipe = load("flux")
    dial = reference.generate(cache_dit.enable_cache(pipe, speedup=3), 0, 9)

    def silent(pipe):  # any weights forecast zeros exactly, so half of the samples can never gain
        with pipe.transformer.register_forward_hook(lambda *call: (0 * call[-1][0],)):
            seeded()(pipe)

    cache_dit.calibrate(pipe, [seeded(), silent], speedup=3, cost=4).save(tmp_path / "plan.json")
    cache_dit.enable_cache(pipe, cache_config=cache_dit.Plan.load(tmp_path / "plan.json"))
    assert reference.generate(pipe, 0, 9).equal(dial)


def test_with_nothing_to_skip_the_plan_is_exact():
    pipe = load("flux")
    exact = reference.generate(pipe, 0, 4)
    cache_dit.enable_cache(pipe, cache_config=cache_dit.calibrate(pipe, seeded(steps=4), speedup=1))
    assert reference.generate(pipe, 0, 4).equal(exact)


@pytest.mark.parametrize(("name", "steps"), [("flux", 1), ("pixart", 3), ("wan", 8)])
def test_the_smallest_budgets_give_a_working_plan(name, steps):
    pipe = load(name)
    cache_dit.enable_cache(pipe, cache_config=cache_dit.calibrate(pipe, seeded(steps=steps), cost=4))
    assert reference.generate(pipe, 0, steps).isfinite().all()
    assert cache_dit.summary(pipe)[0].notes == []


def unseeded(pipe, seeds=itertools.count()):  # noqa: B008
    return reference.generate(pipe, next(seeds), 4)


@pytest.mark.parametrize(
    ("run", "options", "error", "message"),
    [
        (unseeded, {}, ValueError, "fixed seed"),
        (lambda pipe: None, {}, ValueError, "must call the pipeline"),
        ([seeded(steps=4), seeded(steps=5)], {}, ValueError, "4 steps.*5 steps"),
        ([], {}, ValueError, "empty list"),
        ("a prompt", {}, TypeError, "run must be a function.*a prompt"),
        (seeded(), {"speedup": float("nan")}, ValueError, "speedup.*nan"),
        (seeded(), {"speedup": 0.5}, ValueError, "speedup.*0.5"),
        (seeded(), {"cost": 1}, ValueError, "cost.*1"),
    ],
)
def test_bad_arguments_are_refused(run, options, error, message):
    with pytest.raises(error, match=message):
        cache_dit.calibrate(load("flux"), run, **options)


def test_a_bare_model_is_refused():
    with pytest.raises(TypeError, match=r"needs a pipeline.*FluxTransformer2DModel"):
        cache_dit.calibrate(load("flux").transformer, seeded())
