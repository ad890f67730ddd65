"""Loops that are not what the dial assumes: masks inside the denoiser, moved inputs, and steps that are taken twice."""

import copy
import itertools
import math

import diffusers
import pytest
import torch

import cache_dit
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.driver import Driver
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.schedule import with_steps
from tests.support.loops import TEXTS, Field
from tests.support.schedulers import build, error

SHAPE = (2, 3, 4, 8, 8)


def noise(seed=0):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))


def flow(**config):
    return build("FlowMatchEulerDiscrete", {"shift": 3.0} | config)


def stats(target):
    return cache_dit.summary(target, logging=False)[-1]


KEPT = noise(1)
MASKS = {  # of what is kept, by the noise level
    "half": lambda sigma: torch.arange(8) < 4,
    "scattered": lambda sigma: noise(2) > 1,
    "one pixel": lambda sigma: (torch.arange(4 * 64) == 77).view(4, 8, 8),
    "one sample": lambda sigma: torch.tensor([True, False]).view(2, 1, 1, 1, 1) & (noise(2) > 0),
    "shrinking": lambda sigma: noise(2) + 0.5 * sigma > 0,
}


class Inpainting(torch.nn.Module):
    """Predicts `KEPT` under the mask, whatever it is given."""

    def __init__(self, mask):
        super().__init__()
        self.inner, self.mask = Field(), mask

    def forward(self, x, timestep):
        sigma = timestep / 1000
        return torch.where(self.mask(sigma), (x - KEPT) / sigma, self.inner(x, timestep, TEXTS[0])[0])


class Plain:
    def __init__(self, transformer, scheduler):
        self.transformer, self.scheduler = transformer, scheduler

    def __call__(self, steps):
        torch.manual_seed(0)
        x = noise()
        self.scheduler.set_timesteps(steps)
        for t in self.scheduler.timesteps:
            output = self.transformer(x, t) if getattr(self.scheduler, "needs_model", True) else None
            x = self.scheduler.step(output, t, x)[0]
        return x


def cached(loop, entry, **settings):
    """The loop with the dial in it, and what `summary` takes."""
    if entry == "pipeline":
        return cache_dit.enable_cache(loop, **settings), loop
    if entry == "model":
        return loop, cache_dit.enable_cache(loop.transformer, scheduler=loop.scheduler, **settings)
    loop.scheduler = cache_dit.wrap_scheduler(loop.scheduler, **settings)
    return loop, loop.scheduler


@pytest.mark.parametrize("config", [{}, {"stochastic_sampling": True}], ids=["euler", "stochastic"])
@pytest.mark.parametrize(
    ("mask", "entry"), [("half", "pipeline"), ("half", "model"), *((mask, "scheduler") for mask in MASKS)]
)
def test_what_the_model_leaves_fixed_stays_fixed(mask, entry, config):
    loop, target = cached(Plain(Inpainting(MASKS[mask]), flow(**config)), entry, speedup=3)
    moved = (loop(30) - KEPT).abs() * MASKS[mask](0)
    assert moved.max() < 1e-5 and len(stats(target).computed_steps) == 10


def test_under_fresh_noise_it_stays_as_fixed_as_bfloat16_can_say():
    model = Inpainting(MASKS["half"])
    loop = Plain(lambda x, t: model(x, t).bfloat16(), flow(stochastic_sampling=True))
    uncached, skipping = ((each(30) - KEPT)[..., :4].norm() for each in (copy.copy(loop), cached(loop, "scheduler")[0]))
    assert skipping < 1.5 * uncached
    assert stats(loop.scheduler).bytes_held <= 10 * KEPT.bfloat16().nbytes


def test_it_stays_fixed_in_a_bare_model_with_no_scheduler():
    class Images(Inpainting):
        def forward(self, x, timestep):
            return torch.where(self.mask(0), KEPT, x - timestep / 1000 * self.inner(x, timestep, TEXTS[0])[0])

    model, x = cache_dit.enable_cache(Images(MASKS["half"]), speedup=3, num_inference_steps=30), noise()
    for step, (sigma, after) in enumerate(itertools.pairwise(torch.linspace(1, 0, 31))):
        image = model(x, 1000 * sigma)
        x = torch.lerp(image, x, after / sigma) + 0.1 * after * noise(10 + step)
    assert (x - KEPT)[..., :4].abs().max() < 1e-5 and len(stats(model).computed_steps) == 10


def test_a_mask_in_one_sample_does_not_reach_another():
    def second(mask):
        return cached(Plain(Inpainting(mask), flow()), "scheduler", speedup=3)[0](30)[1]

    assert second(MASKS["one sample"]).equal(second(lambda sigma: torch.tensor(False)))


@pytest.mark.parametrize("prediction", ["sample", "epsilon"])
def test_ties_in_bfloat16_are_not_taken_for_a_mask(prediction):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False)
    scheduler.set_timesteps(40)
    solver, computed = schedulers.describe(scheduler, 0, 40), frozenset([0, 1, 2, *range(3, 40, 2)])
    driver, alone = Driver(Forecaster(solver, computed), print), Forecaster(solver, computed)
    for step in range(40):
        output = (KEPT + 0.02 * step * noise(3) + 0.003 * noise(4 + step)).bfloat16()
        expected = alone.observe(step, output, KEPT) if step in computed else alone.forecast(step, KEPT)
        assert driver.answer(step, output if step in computed else None, KEPT).equal(expected)
    assert driver.nbytes == alone.nbytes


@pytest.mark.parametrize(
    ("steps", "expected"), [([5], {0, 2, 5, 9}), ([4], {0, 2, 4, 9}), ([1, 3], {0, 1, 3, 9}), (range(5), {*range(5)})]
)
def test_a_change_of_the_model_takes_the_nearest_computed_step(steps, expected):
    assert with_steps(frozenset([0, 2, 4, 9]), steps) == expected


MOVES = {
    "rotated": lambda x, step: x.roll(step, 2),
    "flipped": lambda x, step: x.flip(-1) if step % 2 else x,
    "shifted later": lambda x, step: x.roll(step if abs(step) > 12 else 0, -1),
}
SCALES = {
    "constant": lambda step: 3.0,
    "drifting": lambda step: 3 - math.cos(step / 10),
    "jumping": lambda step: 4.0 if step < 15 else 2.0,
}


class Moving(Plain):
    """The model sees the latents moved, and its output is moved back."""

    def __call__(self, move, scale):
        torch.manual_seed(0)
        x = noise()
        self.scheduler.set_timesteps(30)
        for step, t in enumerate(self.scheduler.timesteps):
            cond, uncond = (move(self.transformer(move(x, step), t, text)[0], -step) for text in TEXTS)
            self._guidance_scale = scale(step)
            x = self.scheduler.step(torch.lerp(uncond, cond, self._guidance_scale), t, x)[0]
        return x


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("move", MOVES)
def test_the_models_input_may_be_moved(move, scale):
    pipe = Moving(Field(), flow())
    exact = pipe(MOVES[move], SCALES[scale])
    assert error(cache_dit.enable_cache(pipe)(MOVES[move], SCALES[scale]), exact) < 0.03
    assert len(stats(pipe).computed_steps) <= 16


def test_a_scale_that_changes_at_random_is_applied_at_every_step():
    pipe, request = Moving(Field(), flow()), (lambda x, step: x, lambda step: 3 + 2 * math.cos(step**3))
    exact = pipe(*request)
    assert error(cache_dit.enable_cache(pipe)(*request), exact) < 0.02


def test_fresh_noise_is_removed_at_every_step_while_the_scale_drifts():
    def miss(scale):
        pipe, request = Moving(Field(), flow(stochastic_sampling=True)), (lambda x, step: x, SCALES[scale])
        exact = pipe(*request)
        return error(cache_dit.enable_cache(pipe)(*request), exact)

    assert miss("drifting") < 1.5 * miss("constant")


class Previewing(Plain):
    def __call__(self, preview, when=lambda step: True):
        x, scheduler = noise(), self.scheduler
        scheduler.set_timesteps(15)
        for step, t in enumerate(scheduler.timesteps):
            output = self.transformer(x, t, TEXTS[0])[0]
            if preview == "before" and when(step):
                index = getattr(scheduler, "step_index", None)
                scheduler.step(output.clone(), t, x)
                scheduler._step_index = index
            elif preview == "copy" and when(step):
                copy.deepcopy(scheduler).step(output, t, x)
            elif preview == "one sample" and when(step):
                scheduler.step(output[:1], t, x[:1])
            x, before = scheduler.step(output, t, x)[0], x
            if preview == "after" and when(step):
                scheduler.step(output, t, before)
        return x


@pytest.mark.parametrize("entry", ["pipeline", "model"])
@pytest.mark.parametrize(
    ("name", "preview"),
    [
        *(("DDIM", how) for how in ("before", "after", "one sample")),
        *(("FlowMatchEulerDiscrete", how) for how in ("before", "copy")),
    ],
)
def test_a_preview_costs_nothing(name, preview, entry):
    scheduler = build(name, {"clip_sample": False} if name == "DDIM" else {})
    loop, target = cached(Previewing(Field(), scheduler), entry, speedup=3)
    expected, plain = loop(None), stats(target)
    for when in (lambda step: True, lambda step: step % 5 == 4):
        assert loop(preview, when).equal(expected)
        assert (stats(target).steps, stats(target).computed_steps) == (15, plain.computed_steps)


@pytest.mark.parametrize("entry", ["pipeline", "model"])
def test_a_preview_may_leave_out_the_noise_of_the_real_step(entry):
    class Noisy(Plain):
        def __call__(self, previews):
            x, generator = noise(), torch.Generator().manual_seed(0)
            self.scheduler.set_timesteps(15)
            for t in self.scheduler.timesteps:
                output = self.transformer(x, t, TEXTS[0])[0]
                if previews:
                    self.scheduler.step(output, t, x)
                x = self.scheduler.step(output, t, x, eta=1.0, generator=generator)[0]
            return x

    loop, _ = cached(Noisy(Field(), diffusers.DDIMScheduler(clip_sample=False)), entry, speedup=3)
    assert loop(previews=True).equal(loop(previews=False))


def test_samples_that_take_a_step_one_by_one_run_uncached():
    class OneByOne(Plain):
        def __call__(self):
            x = noise()
            self.scheduler.set_timesteps(12)
            for t in self.scheduler.timesteps:
                rows = zip(self.transformer(x, t, TEXTS[0])[0].split(1), x.split(1), strict=True)
                x = torch.cat([self.scheduler.step(output, t, sample)[0] for output, sample in rows])
            return x

    pipe = OneByOne(Field(), diffusers.DDIMScheduler())
    exact = pipe()
    assert error(cache_dit.enable_cache(pipe, speedup=3)(), exact) < 1e-5
    assert stats(pipe).reasons == ["repeated_timestep"]


class Denoiser(torch.nn.Module):
    """The best prediction for Gaussian data around the prompt, as an EDM network gives it."""

    def forward(self, x, timestep, text):
        sigma, variance = math.exp(4 * timestep), torch.logspace(-2, 0, 8)
        norm = math.hypot(sigma, 0.5)
        image = text.mean() + variance / (variance + sigma**2) * (x * norm - text.mean())
        return (image - x * 0.25 / norm) * norm / (0.5 * sigma)


class Converting(Plain):
    """As Cosmos 1: one step turns both branches into images, and another takes the guided image."""

    def __call__(self, steps):
        scheduler = self.scheduler
        scheduler.set_timesteps(steps)
        x = noise() * scheduler.init_noise_sigma
        for t in scheduler.timesteps:
            both = torch.cat([self.transformer(scheduler.scale_model_input(x, t), t, text) for text in TEXTS])
            cond, uncond = scheduler.step(both, t, torch.cat([x, x]), return_dict=False)[1].chunk(2)
            scheduler._step_index -= 1
            image = cond + 7 * (cond - uncond)
            x = scheduler.step(image, t, x, pred_original_sample=image)[0]
        return x


def test_a_step_that_only_converts_the_output_is_left_alone():
    pytest.importorskip("diffusers", "0.34")
    pipe = Converting(Denoiser(), diffusers.EDMEulerScheduler())
    exact, fewer = pipe(36), pipe(18)
    assert error(cache_dit.enable_cache(pipe)(36), exact) < error(fewer, exact) / 5
    assert (stats(pipe).steps, len(stats(pipe).computed_steps), stats(pipe).notes) == (36, 18, [])
