"""A plan at another speed, through every way of giving one, and on calls unlike those that it was learnt from."""

import pytest

import cache_dit
from cache_dit.caching.plans import forecaster, recording
from cache_dit.caching.plans.recording import Recorder
from tests.support.loops import Field, Pipeline, notes, sample_with
from tests.workflows.scenes import SCENES

STEPS, SPEEDUP = 21, 3


@pytest.fixture(scope="module")
def plan():
    return cache_dit.calibrate(Pipeline(), lambda pipe: pipe(16), speedup=4, cost=4)


def by_override(plan, _):
    pipe = cache_dit.enable_cache(Pipeline(), speedup=2)
    with cache_dit.override(plan, speedup=SPEEDUP):
        return pipe, pipe(STEPS)


def by_refresh(plan, _):
    pipe = cache_dit.enable_cache(Pipeline(), speedup=2)
    cache_dit.refresh_context(pipe, cache_config=plan, speedup=SPEEDUP)
    return pipe, pipe(STEPS)


def by_file(plan, folder):
    plan.save(folder / "plan.json")
    (folder / "fast.yaml").write_text(f"cache_config:\n  plan: plan.json\n  speedup: {SPEEDUP}\n")
    pipe = cache_dit.enable_cache(Pipeline(), **cache_dit.load_configs(folder / "fast.yaml"))
    return pipe, pipe(STEPS)


def by_bare_model(plan, _):
    scheduler = Pipeline().scheduler
    model = cache_dit.enable_cache(Field(), plan, speedup=SPEEDUP, scheduler=scheduler)
    return model, sample_with(model, scheduler, STEPS)


@pytest.mark.parametrize("way", [by_override, by_refresh, by_file, by_bare_model])
def test_each_way_of_giving_a_plan_and_a_speedup_gives_one_picture(plan, way, tmp_path):
    target, picture = way(plan, tmp_path)
    assert (len(cache_dit.summary(target, logging=False)[-1].computed_steps), notes(target)) == (STEPS // SPEEDUP, "")
    assert picture.equal(cache_dit.enable_cache(Pipeline(), plan, speedup=SPEEDUP)(STEPS))
    assert not picture.equal(cache_dit.enable_cache(Pipeline(), speedup=SPEEDUP)(STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux_img2img", "flux_inpaint"])
def test_a_profile_from_pure_noise_serves_a_loop_that_starts_from_a_picture(name):
    scene, recorder = SCENES[name](), Recorder()
    with recorder.recording(scene.pipe):
        scene(1, num_inference_steps=28, strength=1.0)
    scene = scene.given(num_inference_steps=30, strength=0.6)
    uncached, errors = scene(), []
    for config in (None, recorder.plan(4)):
        cache_dit.enable_cache(scene.pipe, config, speedup=SPEEDUP)
        errors.append((scene() - uncached).norm())
    assert not notes(scene.pipe)
    assert errors[1] < errors[0]


@pytest.mark.slow
def test_the_audios_scheduler_reads_the_audios_guidance(monkeypatch):
    scene, recorder, matches = SCENES["ltx2_with_audio"](), Recorder(), []

    def watched(solver, step, guided, branches):
        branches = list(branches)
        matches.append({branch.shape[1:] for branch in branches} == {guided.shape[1:]})
        return forecaster.guidance_of(solver, step, guided, branches)

    monkeypatch.setattr(recording, "guidance_of", watched)
    with recorder.recording(scene.pipe):
        scene(num_inference_steps=4)
    assert matches == [True] * 8
