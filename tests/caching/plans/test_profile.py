"""What a plan learns of a model, and its use on other calls. The model is exact, and costs next to nothing."""

import copy
import dataclasses

import diffusers
import numpy as np
import pytest
import torch

import cache_dit
from benchmarks.models import enlarged, reference
from cache_dit.caching.plans import bands
from cache_dit.caching.plans.forecaster import PlanForecaster, guidance_of
from cache_dit.caching.plans.plan import MOST_STEPS
from cache_dit.caching.plans.profile import MOST_LEVELS, profile_of
from cache_dit.caching.plans.recording import Recorder
from cache_dit.caching.steps.solver import unknown


def mixture(guidance=1.0, shift=3.0, zoom=1):
    model = enlarged.Enlarged(None, enlarged.Mixture(), (4, 16, 16), zoom, 1 if zoom == 1 else 0.8, 2)
    return enlarged.Pipeline(model, diffusers.FlowMatchEulerDiscreteScheduler(shift=shift), guidance, torch.float32)


def learnt(pipe, *step_counts):
    recorder = Recorder()
    for steps in step_counts:
        with recorder.recording(pipe):
            pipe(1000 + steps, steps, 2)
    return recorder.plan(4)


@pytest.fixture(scope="module")
def plan():
    return learnt(mixture(), 40)


@pytest.fixture(scope="module")
def guided_plan():
    return learnt(mixture(guidance=4), 40)


def lead(pipe, plan, steps, speedup):
    """In dB over the dial, at the same work and with nothing to say."""
    uncached = pipe(0, steps, 4)
    dial = cache_dit.enable_cache(pipe, speedup=speedup)(0, steps, 4)
    planned = cache_dit.enable_cache(pipe, plan, speedup=speedup)(0, steps, 4)
    (stats,) = cache_dit.summary(pipe, logging=False)
    assert (len(stats.computed_steps), stats.notes) == (steps // speedup, [])
    return 10 * ((dial - uncached).square().mean() / (planned - uncached).square().mean()).log10().item()


@pytest.mark.parametrize(("steps", "speedup", "shift"), [(20, 3, 3.0), (30, 4, 2.0), (48, 4, 5.0)])
def test_a_profile_beats_the_dial_at_other_steps_speeds_and_shifts(plan, steps, speedup, shift):
    assert lead(mixture(shift=shift), plan, steps, speedup) > 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_profile_from_float32_does_no_harm_in_half_precision(plan, guided_plan, dtype):
    for pipe, its_plan in ((mixture(), plan), (mixture(guidance=4), guided_plan)):
        pipe.dtype = dtype
        assert lead(pipe, its_plan, 28, 4) > -1


def test_recordings_of_unlike_calls_are_pooled():
    assert lead(mixture(), learnt(mixture(), 16, 70), 28, 4) > 1.5


def test_a_profile_does_no_harm_at_another_size_or_guidance(plan, guided_plan):
    assert lead(mixture(zoom=2), plan, 28, 4) > -1
    assert lead(mixture(guidance=4), plan, 28, 4) == 0  # a profile without guidance gives way to the dial's prior
    assert lead(mixture(), guided_plan, 28, 4) > -1


def test_a_profile_with_fewer_levels_than_there_are_computed_steps_gives_way_to_the_dials_prior():
    assert lead(mixture(), learnt(mixture(), 8), 36, 3) == 0


def test_a_profile_of_the_last_steps_alone_does_no_harm_on_a_whole_loop(plan):
    late = {name: [rows[25:] for rows in getattr(plan.profile, name)] for name in ("values", "latents")}
    late["levels"] = plan.profile.levels[25:]
    assert lead(mixture(), dataclasses.replace(plan, profile=dataclasses.replace(plan.profile, **late)), 28, 4) > -1


def test_a_solver_that_adds_noise_cannot_use_velocities_and_gets_the_dials_weights(plan):
    pipe = mixture()
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    if "stochastic_sampling" not in pipe.scheduler.config:
        pytest.skip("this diffusers has no stochastic flow sampler")
    pipe.scheduler = type(pipe.scheduler)(shift=3.0, stochastic_sampling=True)

    def picture(config):
        torch.manual_seed(0)
        return cache_dit.enable_cache(pipe, config, speedup=2)(0, 12)

    assert picture(plan).equal(picture(None))
    assert learnt(pipe, 12).profile.kind == "image"


def test_recording_leaves_the_picture_and_the_cache_as_they_were():
    pipe, recorder = mixture(guidance=4), Recorder()
    uncached = pipe(0, 12)
    cached = cache_dit.enable_cache(pipe, speedup=3)(0, 12)
    with recorder.recording(pipe):
        assert pipe(0, 12).equal(uncached)
    assert pipe(0, 12).equal(cached)
    assert len(recorder) == 1


@pytest.mark.parametrize(("steps", "factor"), [(3, 1), (8, 0), (8, torch.nan)])
def test_a_loop_that_is_short_silent_or_not_finite_teaches_nothing(steps, factor):
    pipe = mixture()
    pipe.transformer.register_forward_hook(lambda *call: factor * call[-1])
    with pytest.raises(ValueError, match="no generation had a finite loop of 4 or more steps"):
        learnt(pipe, steps)


@pytest.mark.slow
def test_a_very_long_loop_gives_a_small_plan_for_any_call(tmp_path):
    plan = cache_dit.calibrate(mixture(guidance=4), lambda pipe: pipe(0, MOST_STEPS + 1), cost=4)
    plan.save(tmp_path / "plan.json")
    assert (plan.steps, len(plan.profile.levels)) == (0, MOST_LEVELS)
    assert (tmp_path / "plan.json").stat().st_size < 100_000
    assert cache_dit.Plan.load(tmp_path / "plan.json") == plan


def test_a_profile_is_the_same_for_any_rotation_of_the_picture_so_it_holds_none():
    random, levels = np.random.default_rng(0), np.linspace(1, 0.1, 8)
    paths, (rotation, _) = random.normal(size=(3, 1, 8, 100)), np.linalg.qr(random.normal(size=(100, 100)))
    one, other = (profile_of("velocity", levels, elements).at(levels) for elements in (paths, paths @ rotation))
    np.testing.assert_allclose(abs(one), abs(other), atol=1e-5)  # the sign of a term means nothing


def test_between_its_levels_a_profile_gives_the_moments_of_a_smooth_path():
    def paths(levels):
        return np.stack([np.sin(levels[:, None] * np.arange(1, 5) + k) for k in range(3)])[:, None]

    def moments(rows):
        rows = rows.reshape(-1, rows.shape[-1])
        return rows @ rows.T / (rows[0] @ rows[0])

    own, others = np.linspace(0.9, 0.1, 30), np.linspace(0.88, 0.11, 7)
    found = profile_of("velocity", own, paths(own)).at(others)
    np.testing.assert_allclose(moments(found), moments(paths(others)), atol=1e-3)


@pytest.mark.parametrize(
    "arranged",
    [
        lambda c, u: [c, u],
        lambda c, u: [u, c],
        lambda c, u: [torch.cat([u, c])],
        lambda c, u: [-c, -u],
        lambda c, u: [torch.cat([c, 0 * c], 1), torch.cat([u, 0 * u], 1)],
    ],
    ids=["two calls", "unconditional first", "one batch", "negated", "with a variance"],
)
def test_what_guidance_added_is_found_however_the_branches_come(arranged):
    conditional, difference = torch.randn(2, 3, 4, 50, generator=torch.Generator().manual_seed(0))
    guided, branches = conditional + 0.4 * difference, arranged(conditional, conditional - 0.1 * difference)
    torch.testing.assert_close(guidance_of(unknown(4), 0, guided, branches), 0.4 * difference)
    assert guidance_of(unknown(4), 0, guided, [conditional]) is None


@pytest.mark.parametrize("shape", [(2, 3, 16, 16), (1, 2, 3, 9, 20), (1, 4, 1, 2)])
def test_bands_are_orthogonal_and_each_comes_from_its_own_source(shape):
    sources = torch.randn(bands.BANDS, *shape, generator=torch.Generator().manual_seed(0))
    parts = torch.stack(bands.split(sources[0])).flatten(1)
    assert (parts @ parts.T).triu(1).abs().max() < 1e-3
    torch.testing.assert_close(bands.joined(sources), sum(bands.split(source)[k] for k, source in enumerate(sources)))


def test_bands_help_where_a_picture_has_fine_detail():
    plan = learnt(mixture(zoom=2), 40)
    whole = dataclasses.replace(plan, profile=plan.profile.whole())
    assert lead(mixture(zoom=2), plan, 28, 4) > lead(mixture(zoom=2), whole, 28, 4)


def test_a_pipeline_gives_a_plan_its_latent_and_guidance(plan, guided_plan):
    assert (bool(plan.profile.latents), bool(plan.profile.guidance)) == (True, False)
    pipe = cache_dit.enable_cache(mixture(guidance=4), guided_plan)
    first = pipe(0, 24)
    for name in ("latents", "guidance"):
        without = dataclasses.replace(guided_plan, profile=dataclasses.replace(guided_plan.profile, **{name: ()}))
        assert not cache_dit.enable_cache(pipe, without)(0, 24).allclose(first)


def test_a_picture_depends_on_neither_batch_mates_nor_earlier_calls(guided_plan, monkeypatch):
    pipe, embeddings = cache_dit.enable_cache(mixture(guidance=4), guided_plan), reference.embeddings

    def first_picture(factor):
        scale = torch.tensor([1, factor])
        prompts = [(part.transpose(0, -1) * scale).transpose(0, -1) for part in embeddings(0, 2, torch.device("cpu"))]
        monkeypatch.setattr(reference, "embeddings", lambda *_: prompts)
        return pipe(0, 24, 2)[0]

    assert first_picture(1).equal(first_picture(-3))
    assert first_picture(torch.nan).equal(first_picture(1))


def test_a_sample_whose_branches_agree_gets_one_picture_alone_and_beside_a_guided_one(plan, monkeypatch):
    pipe = cache_dit.enable_cache(mixture(guidance=4), plan)
    tokens, pooled, no_tokens, no_pooled = reference.embeddings(0, 2, torch.device("cpu"))

    def first_picture(mate):
        prompts = tokens, torch.stack([no_pooled[0], mate]), no_tokens, no_pooled
        monkeypatch.setattr(reference, "embeddings", lambda *_: prompts)
        return pipe(0, 16, 2)[0]

    assert first_picture(no_pooled[1]).equal(first_picture(pooled[1]))
    first_picture(no_pooled[1])  # calibration must cope with such runs too
    assert not any(cache_dit.calibrate(pipe, lambda pipe: pipe(0, 8, 2), 2, cost=4).weights)


@pytest.mark.parametrize("banded", [False, True], ids=["guidance", "bands"])
def test_a_skipped_step_needs_no_data_on_the_host(plan, guided_plan, banded, monkeypatch):
    forecast, skipped = PlanForecaster.forecast, []

    def strict(forecaster, step, sample):
        with monkeypatch.context() as patch:
            for name in ("cpu", "numpy", "tolist", "item", "__bool__"):
                patch.setattr(torch.Tensor, name, None)
            skipped.append(step)
            return forecast(forecaster, step, sample)

    monkeypatch.setattr(PlanForecaster, "forecast", strict)
    pipe, plan = (mixture(), plan) if banded else (mixture(guidance=4), guided_plan)
    assert plan.profile.banded == banded
    assert cache_dit.enable_cache(pipe, plan)(0, 24, 2).isfinite().all()
    assert len(skipped) == 18


def test_a_wrapped_scheduler_gives_the_pipelines_picture_also_from_a_copy(plan):
    pipe = mixture()
    scheduler = cache_dit.wrap_scheduler(copy.deepcopy(pipe.scheduler), plan, speedup=3)
    scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / 18, 18).tolist())
    latents = torch.randn(1, *pipe.transformer.shape, generator=torch.Generator().manual_seed(0))
    tokens, pooled, *_ = reference.embeddings(0, 1, torch.device("cpu"))
    for timestep in scheduler.timesteps:
        scheduler = copy.deepcopy(scheduler)
        output = pipe.transformer(latents, timestep, tokens, pooled) if scheduler.needs_model else None
        latents = scheduler.step(output, timestep, latents).prev_sample
    torch.testing.assert_close(latents / 4 + 0.5, cache_dit.enable_cache(pipe, plan, speedup=3)(0, 18))


def test_with_a_plan_a_wrapped_scheduler_holds_at_most_ten_latents_in_bfloat16(guided_plan):
    scheduler = cache_dit.wrap_scheduler(mixture().scheduler, guided_plan, speedup=3)
    scheduler.set_timesteps(24)
    outputs, held = torch.randn(24, 1, 4, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16(), []
    latents = outputs[0]
    for timestep, output in zip(scheduler.timesteps[:-1], outputs, strict=False):
        latents = scheduler.step(output if scheduler.needs_model else None, timestep, latents).prev_sample
        held.append(cache_dit.summary(scheduler, logging=False)[0].bytes_held / latents.nbytes)
    assert 9 <= max(held) <= 10


def test_of_several_plans_a_call_takes_its_own_or_else_a_profile_of_its_model(plan):
    pipe = mixture()
    fitted = cache_dit.calibrate(pipe, lambda pipe: pipe(1, 12, 2), 3, cost=4)
    plans = [dataclasses.replace(plan, model="Other"), plan, fitted]
    for steps, expected in ((12, fitted), (16, plan)):
        assert cache_dit.enable_cache(pipe, plans)(0, steps).equal(cache_dit.enable_cache(pipe, expected)(0, steps))
