"""Every scheduler of diffusers that takes a model's output and a latent, in a loop around an exact denoiser."""

import copy

import diffusers
import numpy as np
import pytest
import torch

import cache_dit
from cache_dit.caching.steps import schedulers
from tests.support.schedulers import DETERMINISTIC, STOCHASTIC, Loop, build, each, error


@pytest.mark.slow
@each(DETERMINISTIC)
def test_half_the_work_is_much_closer_than_half_the_steps(name, config, options):
    loop = Loop(build(name, config))
    fewer, loop = loop(15, **options), Loop(build(name, config))
    exact, calls = loop(30, **options), loop.transformer.calls
    cached = cache_dit.enable_cache(loop)(30, **options)
    assert loop.transformer.calls == calls + calls // 2
    assert error(cached, exact) < error(fewer, exact) / 2


@each(STOCHASTIC)
def test_fresh_noise_is_still_removed_on_a_skipped_step(name, config, options):
    loop = Loop(build(name, config), variances=0)  # there is one image, so the model's every answer can be foreseen
    loop(12, **options)
    exact, calls = torch.stack(loop.latents), loop.transformer.calls
    cache_dit.enable_cache(loop, speedup=4)(12, **options)
    assert loop.transformer.calls == calls + calls // 4
    assert error(torch.stack(loop.latents), exact) < 0.02


@each(DETERMINISTIC + STOCHASTIC)
def test_the_response_predicts_where_any_values_lead(name, config, options):
    scheduler = build(name, config)
    scheduler.set_timesteps(10)
    steps, state = len(scheduler.timesteps), torch.get_rng_state()
    solver = schedulers.describe(scheduler, 0, steps, options)
    assert torch.get_rng_state().equal(state)
    assert solver.stochastic == ((name, config, options) in STOCHASTIC)
    assert solver.sigmas[0] > 0.9 > 0.2 > solver.sigmas[-1]

    def end(values):
        twin, x = copy.deepcopy(scheduler), torch.zeros(1, 1, 1, 1)
        torch.manual_seed(0)
        for i, t in enumerate(twin.timesteps):
            getattr(twin, "scale_model_input", lambda *_: None)(x, t)
            x = twin.step((float(values[i]) - x * solver.c_skip[i]) / solver.c_out[i], t, x, **options)[0]
        return x.item()

    values = np.random.default_rng(0).uniform(0.1, 0.9, steps)
    assert end(values) - end(0 * values) == pytest.approx(solver.response[-1] @ values, rel=0.1)


def test_the_velocity_of_a_straight_path_is_constant_whatever_the_model_predicts():
    image, epsilon = 0.3, -1.2
    for kind in ("epsilon", "v_prediction", "sample"):
        scheduler = diffusers.DDIMScheduler(prediction_type=kind)
        scheduler.set_timesteps(10)
        solver, kept = schedulers.describe(scheduler, 2, 8), scheduler.alphas_cumprod[scheduler.timesteps[2:]].double()
        signal, noise = kept.sqrt().numpy(), (1 - kept).sqrt().numpy()
        output = {"epsilon": epsilon, "v_prediction": signal * epsilon - noise * image, "sample": image}[kind]
        values = solver.c_out * output + solver.c_skip * (signal * image + noise * epsilon)
        assert values == pytest.approx(epsilon - image)
        assert solver.response[-1] == pytest.approx(np.diff(solver.sigmas), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(n[:-9] for n in dir(diffusers) if n.endswith("Scheduler") and "Flax" not in n))
def test_no_scheduler_crashes_or_gives_a_nan(name):
    ran = 0
    for steps, speedups in ((1, [1, 2]), (2, [2]), (3, [1.5]), (5, [1.2, 2]), (13, [1.1, 3, 13]), (30, [None, 7])):
        try:
            loop = Loop(build(name, {}))
            exact, state = loop(steps), torch.get_rng_state()
        except Exception:  # it needs another kind of loop, or more steps
            continue
        for speedup in speedups * bool(exact.isfinite().all()):
            loop = cache_dit.enable_cache(Loop(build(name, {})), speedup=speedup)
            assert (result := loop(steps)).abs().max() < 100 * (1 + exact.abs().max()), (steps, speedup)
            assert torch.get_rng_state().equal(state)
            if speedup == 3:
                assert Loop(cache_dit.wrap_scheduler(build(name, {}), speedup=3))(steps).equal(result)
            ran += 1
    if not ran:
        pytest.skip("it does not run in a plain loop")


def test_a_stranger_is_forecast_raw_and_stepped_only_by_its_loop():
    class Stranger:
        config, stepped = {}, 0

        def set_timesteps(self, steps):
            self.timesteps = torch.arange(steps)

        def step(self, model_output, timestep, sample):
            Stranger.stepped += 1
            return (sample - model_output / len(self.timesteps),)

    loop = Loop(Stranger())
    exact = loop(20)
    assert error(cache_dit.enable_cache(loop)(20), exact) < 0.02
    assert (loop.transformer.calls, Stranger.stepped) == (30, 40)


@pytest.mark.parametrize("name", ["EulerDiscrete", "DDIM", "DPMSolverMultistep"])
def test_the_default_device_does_not_hide_the_solver(name):
    scheduler = build(name, {})
    scheduler.set_timesteps(11)
    with torch.device("meta"):
        assert schedulers.describe(scheduler, 0, 11).response.any()


def test_a_scheduler_that_clips_gets_an_early_second_step():
    def second(**config):
        loop = cache_dit.enable_cache(Loop(build("DDIM", config)), speedup=4)
        loop(50)
        return cache_dit.summary(loop, logging=False)[0].computed_steps[1]

    assert second(clip_sample=True) == second(clip_sample=False, thresholding=True) < second(clip_sample=False)
