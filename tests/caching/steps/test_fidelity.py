"""The headline: closer pictures than the best peer at each speed. `benchmarks/fidelity` measures it at length."""

import functools

import numpy as np
import pytest
import torch

import cache_dit
from benchmarks.fidelity import guidance, stand_ins
from benchmarks.models import enlarged, reference
from tests.support.cases import load

# The best PSNR of 57 to 84 settings of cache-dit 1.5.3, diffusers' caches and fewer steps, for seed 0 and 12 samples.
BEST_PEER = {"flux": (53.7, 48.3, 38.3), "wan": (47.6, 38.5, 32.7), "pixart": (38.3, 31.3, 25.4)}
DIAL_LEAD = {"flux": 3, "wan": 7, "pixart": 4}
CALIBRATED_LEAD = {"flux": 10, "wan": 8, "pixart": 4}


@functools.cache
def exact(name):
    return reference.generate(load(name), 0, reference.STEPS[name], 12)


@functools.cache
def scored(name, **settings):
    """The PSNR, and the mean forecast error that the summary reports."""
    pipe = cache_dit.enable_cache(load(name), **settings)
    psnr = reference.psnr(exact(name), reference.generate(pipe, 0, reference.STEPS[name], 12))
    return psnr, np.mean(list(cache_dit.summary(pipe)[0].forecast_errors.values()))


def test_the_dial_is_far_closer_than_fewer_steps_at_the_same_work():
    """Small enough for the default run. Holding each computed output in place of a forecast gives no lead."""
    pipe = load("flux")
    uncached, fewer = (reference.generate(pipe, 0, steps, 2) for steps in (18, 6))
    cached = reference.generate(cache_dit.enable_cache(pipe, speedup=3), 0, 18, 2)
    assert reference.psnr(uncached, cached) > reference.psnr(uncached, fewer) + 8


@pytest.mark.slow
@pytest.mark.parametrize("name", BEST_PEER)
def test_the_dial_leads_the_best_peer_at_every_speed(name):
    leads = np.array([scored(name, speedup=speedup)[0] for speedup in (2, 3, 4)]) - BEST_PEER[name]
    assert leads.min() > 0
    assert leads.mean() >= DIAL_LEAD[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", BEST_PEER)
def test_the_reported_forecast_error_ranks_speeds_as_psnr_does(name):
    psnr, errors = zip(*(scored(name, speedup=speedup) for speedup in (2, 3, 4)), strict=True)
    assert psnr[0] > psnr[1] > psnr[2]
    assert 0 < errors[0] < errors[1] < errors[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", BEST_PEER)
def test_a_plan_from_one_batch_of_two_leads_on_unseen_prompts(name):
    plan = cache_dit.calibrate(load(name), lambda pipe: reference.generate(pipe, 1000, reference.STEPS[name], 2))
    psnr, _ = scored(name, cache_config=plan)
    assert psnr >= BEST_PEER[name][2] + CALIBRATED_LEAD[name]
    assert psnr > scored(name, speedup=4)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", BEST_PEER)
def test_in_bfloat16_the_dial_beats_fewer_steps(name):
    pipe, steps = load(name).to(torch.bfloat16), reference.STEPS[name]
    uncached = reference.generate(pipe, 3, steps, 4)
    fewer = {speedup: reference.generate(pipe, 3, steps // speedup, 4) for speedup in (3, 4)}
    for speedup, pixels in fewer.items():
        cached = reference.generate(cache_dit.enable_cache(pipe, speedup=speedup), 3, steps, 4)
        assert reference.psnr(uncached, cached) > reference.psnr(uncached, pixels) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "steps", "dtype", "lead"),
    [
        ("flux", 9, 28, torch.float32, 5),
        ("flux", 9, 28, torch.bfloat16, 5),
        ("wan", 17, 50, torch.float32, 2),
        ("mixture", 10, 40, torch.float32, 3),
    ],
)
def test_on_a_full_size_latent_the_dial_leads_the_published_schedules(name, count, steps, dtype, lead):
    pipe = enlarged.load(name, dtype)
    uncached = pipe(1, steps, 2)
    ours = reference.psnr(uncached, stand_ins.cached(pipe, 1, steps, 2, speedup=steps / count))
    assert ours >= stand_ins.best_published(pipe, uncached, count, 1, steps) + lead


@pytest.mark.slow
def test_at_30_steps_and_guidance_7_the_default_beats_half_the_steps():
    ((_, ours, fewer, warned),) = guidance.measure("pixart", 7, 30, [None], batch=2)
    assert ours > fewer + 1
    assert not warned


@pytest.mark.slow
def test_under_strong_guidance_the_dial_leads_fewer_steps():
    cases = [("pixart", 5, 20), ("pixart", 10, 40), ("pixart", 3, 12), ("wan", 5, 20), ("wan", 7, 30), ("wan", 10, 16)]
    leads = np.array([ours - fewer for case in cases for _, ours, fewer, _ in guidance.measure(*case, seed=1, batch=2)])
    assert leads.mean() >= 4  # these few runs give 4.3, and the benchmark's whole grid 5.6
    assert np.mean(leads < -1) <= 1 / 6


@pytest.mark.slow
def test_a_picture_does_not_depend_on_its_batch_mates():
    pipe = cache_dit.enable_cache(load("pixart"), speedup=3)
    tokens, _, no_tokens, _ = reference.embeddings(0, 3, "cpu")

    def first_picture(mate):
        chosen = [0, mate]
        mask = torch.ones(tokens[chosen].shape[:2])
        return pipe(
            prompt_embeds=tokens[chosen], negative_prompt_embeds=no_tokens[chosen], negative_prompt=None,
            prompt_attention_mask=mask, negative_prompt_attention_mask=mask, guidance_scale=7, output_type="latent",
            generator=[torch.Generator().manual_seed(seed) for seed in chosen], use_resolution_binning=False,
        ).images[0]  # fmt: skip

    assert first_picture(1).equal(first_picture(2))


@pytest.mark.slow
def test_a_run_that_falls_behind_fewer_steps_says_so_and_its_advice_helps(caplog):
    (_, ours, fewer, warned), (_, advised, _, _) = guidance.measure("pixart", 10, 40, [2, 1.3])
    assert ours < fewer - 3
    assert warned
    assert "Use speedup=1.3, or 20 steps with no cache." in caplog.text
    assert advised > fewer
