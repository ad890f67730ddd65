"""`wrap_sampler`, on k-diffusion's own samplers where that package is installed, and on samplers that users write."""

import functools
import inspect
import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from tqdm import trange

import cache_dit
from benchmarks.fidelity import samplers
from benchmarks.models import k_samplers, reference

VARIANCES = torch.logspace(-2, 0.5, 32).view(1, 2, 4, 4)
NOISE = torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(0))
SIGMAS = {
    "karras": lambda steps: torch.cat([torch.linspace(14.6 ** (1 / 7), 0.03 ** (1 / 7), steps) ** 7, torch.zeros(1)]),
    "flow": lambda steps: 3 / (2 + 1 / torch.linspace(1, 0, steps + 1)),
}
denoiser = functools.cache(k_samplers.Denoiser)


def real(name):
    if k_samplers.sampling() is None:
        pytest.skip("needs k-diffusion; see benchmarks/fidelity/samplers.py")
    return getattr(k_samplers.sampling(), f"sample_{name}")


class Gaussian:
    """The best possible denoiser for Gaussian data."""

    def __init__(self, kind="karras"):
        self.kind, self.calls, self.inner_model = kind, 0, types.SimpleNamespace(eta=0.0)

    def __call__(self, x, sigma, shift=0):
        self.calls, sigma = self.calls + 1, sigma.view(-1, 1, 1, 1)
        signal = 1 - sigma if self.kind == "flow" else 1
        return (shift + signal * VARIANCES * (x - signal * shift) / (signal**2 * VARIANCES + sigma**2)).to(x.dtype)

    def sample(self, sampler, steps=20, noise=NOISE, **options):
        torch.manual_seed(0)
        self.calls, sigmas = 0, SIGMAS[self.kind](steps)
        return sampler(self, noise * sigmas[0], sigmas, **options)


def euler(model, x, sigmas, extra_args=None, callback=None):
    for i, sigma in enumerate(sigmas[:-1]):
        denoised = model(x, sigma.expand(len(x)), **extra_args or {})
        if callback:
            callback({"i": i, "denoised": denoised})
        x = x + (x - denoised) / sigma * (sigmas[i + 1] - sigma)
    return x


def multistep(model, x, sigmas, callback=None, disable=None):
    """Adams-Bashforth. Like ComfyUI's UniPC and SA-Solver, it multiplies its history by a float32 matrix."""
    slopes = []
    for i in trange(len(sigmas) - 1, disable=disable):
        slopes = [*slopes[-1:], (x - model(x, sigmas[i].expand(len(x)))) / sigmas[i]]
        if callback:
            callback({"i": i, "sigma": sigmas[i]})
        weights = torch.tensor([-0.5, 1.5] if i else [1.0])
        x = x + (sigmas[i + 1] - sigmas[i]) * torch.stack(slopes, -1) @ weights
    return x


def ancestral(model, x, sigmas, callback=None, disable=None, noise_sampler=None):
    for i in trange(len(sigmas) - 1, disable=disable):
        denoised = model(x, sigmas[i].expand(len(x)))
        if callback:
            callback({"i": i, "sigma": sigmas[i]})
        noise = noise_sampler(sigmas[i], sigmas[i + 1]) if noise_sampler else torch.randn_like(x)
        x = denoised + sigmas[i + 1] * (0.8 * (x - denoised) / sigmas[i] + 0.6 * noise)
    return x


def adaptive(model, x, sigmas, disable=None):
    sigma = sigmas[0]
    while sigma > 0.1:
        slope = (x - model(x, sigma.expand(len(x)))) / sigma
        width = sigma * (0.2 + 0.1 * slope.mean().tanh())
        x, sigma = x - width * slope, sigma - width
    return x


def named(name):
    return {"own multistep": multistep, "own ancestral": ancestral}.get(name) or real(name)


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


def stats(sampler):
    return cache_dit.summary(sampler, logging=False)[0]


def notes(sampler):
    return stats(sampler).notes


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pixart", "wan"])
@pytest.mark.parametrize("name", samplers.DETERMINISTIC + samplers.STOCHASTIC)
def test_on_trained_models_half_the_work_is_as_close_as_half_the_steps_or_closer(name, model, request):
    real(name)
    ours, fewer = samplers.measure(denoiser(model, batch=2), name)
    if (name, model) == ("dpmpp_2m_sde", "pixart"):
        assert ours - fewer > -2.5
        request.applymarker(pytest.mark.xfail(reason="it is 1.9 dB behind half the steps; see docs/samplers.md"))
    assert ours - fewer > {"euler": 6, "dpmpp_2m": 3}.get(name, -1)


@pytest.mark.parametrize("kind", SIGMAS)
@pytest.mark.parametrize("name", ["own multistep", "own ancestral", *samplers.DETERMINISTIC, *samplers.STOCHASTIC])
def test_the_random_stream_callbacks_and_progress_bar_are_untouched(name, kind, capsys):
    def observed(sampler):
        seen = []
        model.sample(sampler, 8, callback=lambda info: seen.append((info["i"], float(info["sigma"]))))
        return seen, torch.get_rng_state().tolist(), capsys.readouterr().err.count(" 0/8 ")

    model, wrapped = Gaussian(kind), cache_dit.wrap_sampler(named(name), speedup=2)
    expected, calls = observed(named(name)), model.calls
    assert observed(wrapped) == expected
    assert (model.calls, notes(wrapped)) == (calls // 2, [])


def test_the_callers_noise_sampler_is_asked_only_by_the_real_run():
    asked = []
    wrapped = cache_dit.wrap_sampler(ancestral, speedup=2)
    Gaussian().sample(wrapped, 10, noise_sampler=lambda *sigmas: asked.append(sigmas) or NOISE, disable=True)
    assert len(asked) == 10


@pytest.mark.parametrize("with_sigmas", [False, True])
def test_an_adaptive_sampler_runs_uncached_and_says_why_once(with_sigmas, caplog):
    def as_comfyui_calls_it(model, x, sigmas, disable=None):
        return real("dpm_adaptive")(model, x, sigmas[-2], sigmas[0], disable=disable)

    sampler = as_comfyui_calls_it if with_sigmas else real("dpm_adaptive")
    arguments = (Gaussian(), 14.6 * NOISE, *([SIGMAS["karras"](30)] if with_sigmas else [0.03, 14.6]))
    wrapped, exact = cache_dit.wrap_sampler(sampler, speedup=2), sampler(*arguments, disable=True)
    assert all(wrapped(*arguments, disable=True).equal(exact) for _ in range(2))
    assert caplog.text.count("it is adaptive") == 1
    assert stats(wrapped).speedup == 1


@pytest.mark.parametrize("kind", SIGMAS)
def test_a_multistep_sampler_beats_fewer_steps(kind):
    runs = (multistep, 30), (multistep, 15), (cache_dit.wrap_sampler(multistep), 30)
    exact, fewer, cached = (Gaussian(kind).sample(*run, disable=True) for run in runs)
    assert error(cached, exact) < error(fewer, exact) / 2


@pytest.mark.parametrize("kind", SIGMAS)
def test_it_keeps_the_signature_and_beats_fewer_steps(kind):
    model, wrapped = Gaussian(kind), cache_dit.wrap_sampler(euler)
    assert (inspect.signature(wrapped), wrapped.__name__) == (inspect.signature(euler), "euler")
    assert "No cached run" in repr(cache_dit.summary(wrapped, logging=False))
    exact, fewer, cached = (
        model.sample(sampler, steps, extra_args={"shift": 0.5})
        for sampler, steps in ((euler, 30), (euler, 15), (wrapped, 30))
    )
    assert error(cached, exact) < error(fewer, exact) / 4
    assert model.calls == 15
    assert "euler: computed 15 of 30 steps" in repr(cache_dit.summary(wrapped, logging=False))


def test_the_result_depends_on_no_batch_mate_and_no_earlier_call():
    model, wrapped = Gaussian(), cache_dit.wrap_sampler(euler, speedup=3)
    together = model.sample(wrapped)
    with pytest.raises(ZeroDivisionError):
        model.sample(wrapped, 12, callback=lambda info: 1 / (info["i"] - 5))
    assert model.sample(wrapped).equal(together)
    torch.testing.assert_close(model.sample(wrapped, noise=NOISE[1:2]), together[1:2], atol=1e-4, rtol=0)


def test_wrapping_again_and_an_override_replace_the_speedup():
    model, wrapped = Gaussian(), cache_dit.wrap_sampler(cache_dit.wrap_sampler(euler, speedup=2), speedup=4)
    model.sample(wrapped)
    assert model.calls == 5
    with cache_dit.override(speedup=1):
        assert model.sample(wrapped).equal(model.sample(euler))


def test_a_sampler_sees_the_models_attributes_and_may_forward_its_options():
    def forwarding(model, x, sigmas, *args, **kwargs):
        model.last_eta = model.inner_model.eta
        return euler(model, x, sigmas, *args, **kwargs)

    model, seen = Gaussian(), []
    model.sample(cache_dit.wrap_sampler(forwarding), extra_args={"shift": 1.5}, callback=seen.append)
    assert (model.calls, len(seen), model.last_eta) == (10, 20, 0)


def test_a_function_that_only_forwards_is_followed_and_its_callback_sees_no_trial():
    model, seen = Gaussian(), []
    wrapped = cache_dit.wrap_sampler(lambda *args, **kwargs: euler(*args, **kwargs))
    wrapped(model, 14.6 * NOISE, SIGMAS["karras"](20), {"shift": 1.5}, seen.append)
    assert (model.calls, len(seen), notes(wrapped)) == (10, 20, [])


def test_a_sampler_may_ask_for_the_models_class():
    def picky(model, x, sigmas):
        return euler(model, x, sigmas) if isinstance(model, Gaussian) else x

    model = Gaussian()
    model.sample(cache_dit.wrap_sampler(picky))
    assert model.calls == 10


def test_a_users_decorator_around_a_wrapped_sampler_stays():
    inner = cache_dit.wrap_sampler(euler, speedup=2)

    @functools.wraps(inner)
    def negated(*args, **kwargs):
        return -inner(*args, **kwargs)

    assert Gaussian().sample(cache_dit.wrap_sampler(negated, speedup=1)).equal(-Gaussian().sample(inner))
    assert stats(negated).speedup == 2


@pytest.mark.parametrize("sigmas", [[], [0.0]])
def test_no_steps(sigmas, caplog):
    assert cache_dit.wrap_sampler(euler, speedup=2)(Gaussian(), NOISE, torch.tensor(sigmas)) is NOISE
    assert not caplog.text


def clamping(model, x, sigmas):
    return euler(lambda *args: model(*args).clamp(-1, 1), x, sigmas)


def rescaling(model, x, sigmas):
    return euler(lambda *args: torch.nn.functional.normalize(model(*args), dim=-1), x, sigmas)


def rolling(axis):
    """The model sees its input moved further at each step, as for looping videos and seamless tiles."""

    def sampler(model, x, sigmas):
        shifts = itertools.count()
        return euler(lambda x, sigma: model(x.roll(n := next(shifts), axis), sigma).roll(-n, axis), x, sigmas)

    return sampler


def with_its_own_arguments(model, x, sigmas):
    return euler(model, x, sigmas, {"shift": torch.ones(())})


def needing_the_real_shape(model, x, sigmas):
    return euler(model, x.view(NOISE.shape), sigmas)


@pytest.mark.parametrize(
    ("sampler", "reason"),
    [
        (adaptive, "adaptive"),
        (lambda model, x, sigmas: x, "does not call the model"),
        (clamping, "no weighted sums"),
        (rescaling, "no weighted sums"),
        *((rolling(axis), "element by element") for axis in range(NOISE.ndim)),
        (with_its_own_arguments, "CFG++"),
        (needing_the_real_shape, "RuntimeError"),
    ],
)
def test_a_sampler_that_cannot_be_followed_runs_uncached_and_says_why(sampler, reason):
    wrapped = cache_dit.wrap_sampler(sampler)
    assert Gaussian().sample(wrapped).equal(Gaussian().sample(sampler))
    assert [reason in note for note in notes(wrapped)] == [True]


def test_latents_that_need_gradients_get_exact_ones():
    noise = NOISE.clone().requires_grad_()
    ours, exact = (
        torch.autograd.grad(Gaussian().sample(sampler, noise=noise).sum(), noise)[0]
        for sampler in (cache_dit.wrap_sampler(euler), euler)
    )
    assert ours.equal(exact)


def test_weights_that_need_gradients_get_exact_ones_where_the_input_is_detached():
    def tuning(model, x, sigmas):
        return euler(lambda x, sigma: model(x.detach(), sigma), x, sigmas)

    def gradient(sampler):
        shift = torch.zeros((), requires_grad=True)
        with torch.enable_grad():
            image = sampler(functools.partial(Gaussian(), shift=shift), 14.6 * NOISE, SIGMAS["karras"](20))
            return torch.autograd.grad(image.sum(), shift)[0]

    fast = cache_dit.wrap_sampler(tuning)
    assert gradient(fast).equal(gradient(tuning)) and cache_dit.summary(fast)[0].reasons == ["gradients"]


@pytest.mark.parametrize("last", [1, 2, 5])
def test_gradients_that_are_turned_on_for_the_last_steps_are_not_lost(last):
    def tuning(model, x, sigmas):
        with torch.no_grad():
            x = euler(model, x, sigmas[:-last])
        with torch.enable_grad():
            return euler(lambda x, sigma: model(x.detach(), sigma), x, sigmas[-last - 1 :])

    def gradient(sampler):
        shift = torch.zeros((), requires_grad=True)
        image = sampler(functools.partial(Gaussian(), shift=shift), NOISE, sigmas)
        return torch.autograd.grad(image, shift, torch.ones_like(image))[0]

    fast, sigmas = cache_dit.wrap_sampler(tuning, 4), SIGMAS["karras"](20)
    assert gradient(fast).equal(gradient(tuning)) and stats(fast).reasons == ["gradients"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_inference_mode(dtype):
    with torch.inference_mode():
        cached, exact = (Gaussian().sample(s, noise=NOISE.to(dtype)) for s in (cache_dit.wrap_sampler(euler), euler))
    assert cached.dtype == dtype
    assert 0 < error(cached.float(), exact.float()) < 0.03


@pytest.mark.parametrize(
    ("settings", "error_type", "message"),
    [
        ({"fn": "euler"}, TypeError, "fn.*'euler'"),
        ({"speedup": 0.5}, ValueError, "speedup.*0.5"),
        ({"min_computed_steps": 0}, ValueError, "min_computed_steps.*0"),
        ({"cache_config": cache_dit.DBCacheConfig()}, TypeError, "cache_config.*DBCacheConfig"),
        ({"changes_at": 0.5}, TypeError, "changes_at.*0.5"),
        ({"changes_at": torch.tensor(0.5)}, TypeError, "changes_at.*0.5"),
        ({"changes_at": [1, float("nan")]}, ValueError, "changes_at.*nan"),
        ({"flow_matching": "yes"}, ValueError, "flow_matching.*'yes'"),
    ],
)
def test_bad_arguments_are_refused(settings, error_type, message):
    with pytest.raises(error_type, match=message):
        cache_dit.wrap_sampler(**{"fn": euler} | settings)


def test_the_floor_on_computed_steps_binds_in_silence():
    model, wrapped = Gaussian(), cache_dit.wrap_sampler(euler, 3, min_computed_steps=6)
    assert model.sample(wrapped, 4).equal(model.sample(euler, 4))
    for steps, calls in ((12, 6), (30, 10)):
        model.sample(wrapped, steps)
        assert (model.calls, notes(wrapped)) == (calls, [])


def test_each_thread_is_told_of_its_own_run():
    wrapped = cache_dit.wrap_sampler(euler, 2)
    with ThreadPoolExecutor(1) as other:
        other.submit(Gaussian().sample, wrapped, 12).result()
        Gaussian().sample(wrapped, 20)
        assert (other.submit(stats, wrapped).result().steps, stats(wrapped).steps) == (12, 20)


@pytest.mark.slow
def test_a_pipelines_plan_gives_a_sampler_the_pipelines_result():
    pipe, model = reference.load("wan"), k_samplers.Denoiser("wan", batch=1, guidance=1)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    plan = cache_dit.calibrate(pipe, lambda pipe: reference.generate(pipe, 1, 12, guidance=1), speedup=2, cost=4)
    expected = reference.generate(cache_dit.enable_cache(pipe, plan), 0, 12, guidance=1)
    wrapped = cache_dit.wrap_sampler(euler, cache_config=plan)
    with torch.no_grad():
        latents = wrapped(model, model.noise, pipe.scheduler.sigmas)
    assert (stats(wrapped).computed_steps, notes(wrapped)) == (list(plan.computed), [])
    torch.testing.assert_close((latents / 2 + 0.5).clamp(0, 1), expected, atol=1e-3, rtol=0)


def test_a_value_that_passes_through_zero_brings_no_warning():
    wrapped = cache_dit.wrap_sampler(euler, 3)
    arguments = lambda x, sigma: x / (1 + sigma[0] ** 2), 10 * NOISE, torch.linspace(10, 0, 31)
    assert error(wrapped(*arguments), euler(*arguments)) < 0.01
    assert notes(wrapped) == []


def test_a_model_may_be_called_by_keyword():
    def by_keyword(model, x, sigmas):
        return euler(lambda x, sigma: model(t=sigma, latents=x), x, sigmas)

    model = Gaussian()
    result = cache_dit.wrap_sampler(by_keyword)(lambda latents, t: model(latents, t), NOISE, SIGMAS["karras"](20))
    assert result.equal(cache_dit.wrap_sampler(euler)(model, NOISE, SIGMAS["karras"](20)))
    assert model.calls == 20


def test_being_told_of_a_variance_exploding_model_helps_at_low_noise():
    sigmas = torch.cat([torch.logspace(0, -1.5, 24), torch.zeros(1)])
    guessed, flow, told = (cache_dit.wrap_sampler(euler, 4, flow_matching=kind) for kind in (None, True, False))
    uncached, guessed, flow, told = (sample(Gaussian(), NOISE, sigmas) for sample in (euler, guessed, flow, told))
    assert guessed.equal(flow)
    assert error(told, uncached) < error(guessed, uncached)


@pytest.mark.parametrize("kind", SIGMAS)
@pytest.mark.parametrize("sampler", [euler, multistep, ancestral])
def test_the_area_that_a_mask_keeps_stays_fixed(sampler, kind):
    model, mask, kept = Gaussian(kind), torch.arange(4) < 2, NOISE.flip(0)

    def inpaint(x, sigma):
        return torch.where(mask, model(x, sigma), kept)

    sigmas, seen = SIGMAS[kind](24), []
    for sample in (sampler, cache_dit.wrap_sampler(sampler, 3)):
        torch.manual_seed(0)
        seen.append(sample(inpaint, sigmas[0] * NOISE, sigmas)[..., 2:])
    assert model.calls == 24 + 8
    torch.testing.assert_close(*seen, atol=1e-5 if sampler is not multistep else 1e-3, rtol=0)


def renewing(kept):
    def sampler(model, x, sigmas):
        for sigma, after in itertools.pairwise(sigmas):
            denoised = model(x, sigma)
            x = denoised + after * (kept * (x - denoised) / sigma + (1 - kept**2) ** 0.5 * torch.randn_like(x))
        return x

    return sampler


@pytest.mark.parametrize(("kept", "reasons"), [(0, ["renewed_noise"]), (0.05, ["renewed_noise"]), (0.7, [])])
def test_a_sampler_that_renews_its_noise_brings_a_warning(kept, reasons):
    wrapped = cache_dit.wrap_sampler(renewing(kept), 2)
    Gaussian().sample(wrapped)
    assert stats(wrapped).reasons == reasons


def by_position(model, x, sigma, shifts):
    return [model(x, sigma, shift) for shift in shifts]


def by_name(model, x, sigma, shifts):
    return [model(x, sigma, shift=shifts[0]), model(x, sigma)]


def late(model, x, sigma, shifts):
    return by_position(model, x, sigma, shifts) if sigma[0] < 2 else [model(x, sigma, shifts[0])] * 2


def on_other_latents(model, x, sigma, shifts):
    return [model(x, sigma, shifts[0]), model(x / 2, sigma, shifts[1])]


def by_attribute(model, x, sigma, shifts):
    return [setattr(model, "offset", shift) or model(x, sigma) for shift in shifts]


class WithOffset(Gaussian):
    offset = 0

    def __call__(self, x, sigma, shift=0):
        return super().__call__(x, sigma, shift + self.offset)


@pytest.mark.parametrize("branches", [by_position, by_name, late, on_other_latents, by_attribute])
def test_several_calls_at_one_sigma_run_uncached_and_say_why(branches):
    def guiding(model, x, sigmas, shifts):
        return euler(lambda x, sigma: torch.lerp(*branches(model, x, sigma, shifts), -2), x, sigmas)

    wrapped = cache_dit.wrap_sampler(guiding, 3)
    assert WithOffset().sample(wrapped, shifts=(0.5, -0.5)).equal(WithOffset().sample(guiding, shifts=(0.5, -0.5)))
    assert len(notes(wrapped)) == 1


WEAKENED = {
    "moved latents": lambda model, x, sigma, denoised: model(x.lerp(denoised, 0.3), sigma),
    "a higher sigma": lambda model, x, sigma, denoised: model(x, 1.1 * sigma),
    "late only": lambda model, x, sigma, denoised: model(0.8 * x, sigma) if sigma[0] < 0.8 else denoised,
}


@pytest.mark.parametrize("kind", SIGMAS)
@pytest.mark.parametrize("weakened", WEAKENED)
def test_guidance_against_a_call_with_the_same_arguments_runs_uncached_and_says_why(weakened, kind):
    def guiding(model, x, sigmas):
        def guided(x, sigma):
            denoised = model(x, sigma)
            return denoised.lerp(WEAKENED[weakened](model, x, sigma, denoised), -0.5)

        return euler(guided, x, sigmas)

    wrapped = cache_dit.wrap_sampler(guiding, 2)
    assert Gaussian(kind).sample(wrapped).equal(Gaussian(kind).sample(guiding))
    assert ["as guidance does" in note for note in notes(wrapped)] == [True]


def implicit(model, x, sigmas):
    """The implicit midpoint rule, solved by iteration."""
    for sigma, after in itertools.pairwise(sigmas):
        slope, middle = (x - model(x, sigma)) / sigma, (sigma + after) / 2
        for _ in range(2):
            guess = x + (middle - sigma) * slope
            slope = (guess - model(guess, middle)) / middle
        x = x + (after - sigma) * slope
    return x


def langevin(model, x, sigmas):
    """Corrects the latents at each sigma before it leaves it."""
    for step, sigma in enumerate(sigmas[:-1]):
        x = x.lerp(model(x, sigma), 0.1) + 0.19**0.5 * sigma * torch.randn_like(x)
        x = euler(model, x, sigmas[step : step + 2])
    return x


@pytest.mark.parametrize("sampler", [implicit, langevin])
def test_calls_that_refine_the_latents_at_one_sigma_are_sped_up(sampler):
    wrapped = cache_dit.wrap_sampler(sampler, 2)
    uncached, fewer, cached = (Gaussian().sample(*run) for run in ((sampler, 20), (sampler, 10), (wrapped, 20)))
    assert error(cached, uncached) < error(fewer, uncached) / 2
    assert (stats(wrapped).speedup, notes(wrapped)) == (2, [])


def test_a_step_of_no_width_is_no_second_call():
    sigmas, wrapped = SIGMAS["karras"](19)[[*range(8), *range(7, 20)]], cache_dit.wrap_sampler(euler, 2)
    wrapped(Gaussian(), 14.6 * NOISE, sigmas)
    assert (stats(wrapped).speedup, notes(wrapped)) == (2, [])


class Switching(Gaussian):
    """Each prompt holds from one of `bounds` to the next, ends included, and prompts that overlap are averaged."""

    def __init__(self, kind, bounds):
        super().__init__(kind)
        self.ranges = list(itertools.pairwise([100, *bounds, 0]))

    def __call__(self, x, sigma):
        shifts = [(-1) ** i / 2 for i, (start, end) in enumerate(self.ranges) if end <= sigma[0] <= start]
        return super().__call__(x, sigma, sum(shifts) / len(shifts))


@pytest.mark.parametrize("kind", SIGMAS)
@pytest.mark.parametrize("places", [[0.5], [9.5], [14], [26.5], [8.5, 18.5]], ids=str)
def test_a_change_that_it_is_told_of_costs_little(places, kind):
    bounds = [torch.lerp(*SIGMAS[kind](28)[int(place) :][:2], place % 1) for place in places]
    model, told = Switching(kind, bounds), cache_dit.wrap_sampler(euler, 2, changes_at=bounds)
    uncached, cached = model.sample(euler, 28), model.sample(told, 28)
    assert 14 <= model.calls <= 16 and notes(told) == []
    assert error(cached, uncached) < error(model.sample(euler, model.calls), uncached) / 4


def test_changes_outside_the_run_change_nothing():
    told = cache_dit.wrap_sampler(euler, 2, changes_at=torch.tensor([0, 15.0]))
    assert Gaussian().sample(told).equal(Gaussian().sample(cache_dit.wrap_sampler(euler, 2)))


def test_a_model_that_changes_at_every_step_runs_uncached_and_says_why():
    bounds = SIGMAS["karras"](20)[1:-1]
    model, told = Switching("karras", bounds), cache_dit.wrap_sampler(euler, 2, changes_at=bounds)
    assert model.sample(told).equal(model.sample(euler))
    assert stats(told).reasons == ["conditioning_changes"]


@pytest.mark.parametrize("changes_at", [[], [2.0]])
def test_a_sampler_that_switches_its_arguments_is_followed_if_told(changes_at):
    def switching(model, x, sigmas, shifts):
        return euler(lambda x, sigma: model(x, sigma, shifts[bool(sigma[0] < 2)]), x, sigmas)

    wrapped = cache_dit.wrap_sampler(switching, 2, changes_at=changes_at)
    assert error(*(Gaussian().sample(sampler, shifts=(0.5, -0.5)) for sampler in (wrapped, switching))) < 0.03
    assert stats(wrapped).reasons == ([] if changes_at else ["conditioning_changes"])
