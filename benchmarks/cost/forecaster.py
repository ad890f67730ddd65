"""The forecaster's host time on a computed step, by the number of steps: `python -m benchmarks.cost.forecaster`."""

import time

import diffusers
import numpy as np
import torch

from benchmarks.models import enlarged
from cache_dit.caching.plans.forecaster import PlanForecaster
from cache_dit.caching.plans.profile import Profile
from cache_dit.caching.plans.recording import Recorder
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.schedule import get_schedule


def milliseconds(profile: Profile | None, steps: int) -> float:
    """The median over a loop at 3x, on one latent of 1,024 numbers."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps)
    solver, latents, times = schedulers.describe(scheduler, 0, steps), torch.randn(steps, 1, 4, 16, 16).cumsum(0), []
    computed = sorted(get_schedule(solver.sigmas, steps // 3, latents[0].numel()))
    forecaster = PlanForecaster(solver, latents[0].numel(), computed, profile, print)
    for step, latent in enumerate(latents):
        if forecaster.should_compute(step):
            start = time.process_time()
            forecaster.observe(step, latent, latent)
            times.append(time.process_time() - start)
        else:
            forecaster.forecast(step, latent)
    return 1000 * float(np.median(times))


def main() -> None:
    pipe, recorder = enlarged.load("mixture"), Recorder()
    pipe.transformer, pipe.guidance = enlarged.Enlarged(None, enlarged.Mixture(), (4, 16, 16), 1, 1, 2), 1
    with recorder.recording(pipe):
        pipe(0, 40, 2)
    for name, profile in (("the dial", None), ("a plan with bands", recorder.plan(3).profile)):
        best = np.min([[milliseconds(profile, steps) for steps in (50, 200, 500)] for _ in range(3)], 0)
        print(f"{name}: {best[0]:.2f} ms at 50 steps, {best[1]:.2f} at 200, {best[2]:.2f} at 500")


if __name__ == "__main__":
    main()
