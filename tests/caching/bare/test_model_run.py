"""A bare model in loops that people write, with no scheduler to ask."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cache_dit
from benchmarks.models import reference
from tests.support.cases import load
from tests.support.loops import POLICIES, TEXTS, Field, each_policy, notes, sample, work

LOOPS = {
    "plain": {},
    "guided": {"guided": (0, 1)},
    "windows": {"windows": 3},
    "guided windows": {"windows": 3, "guided": (0, 1)},
    "heun": {"solver": "heun"},
    "guided heun": {"solver": "heun", "guided": (0, 1)},
    "midpoint": {"solver": "midpoint"},
    "guidance stops": {"guided": (0, 0.6)},
    "guidance starts": {"guided": (0.3, 1)},
    "guidance starts with the other call": {"guided": (0.3, 1), "order": -1},
    "batched guidance starts and stops": {"guided": (0.2, 0.6), "batched": True},
    "guidance stops in windows": {"guided": (0, 0.6), "windows": 3, "order": -1},
}
BEFORE = {
    "one step": {"steps": 1},
    "one step of another seed": {"steps": 1, "seed": 1},
    "one step of another size": {"steps": 1, "frames": 2},
    "one step at low noise": {"steps": 1, "strength": 0.1},
    "one step of another batch": {"steps": 1, "batched": True},
    "two steps": {"steps": 2},
    "fewer steps": {"steps": 7},
    "more steps": {"steps": 31},
    "aborted": {"steps": 20, "stop": 3},
}


def cached(policy, steps=20, model=Field):
    return cache_dit.enable_cache(model(), num_inference_steps=steps, **policy)


@each_policy
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_steps_are_timesteps_and_a_request_repeats_itself(policy, loop):
    steps = 40 if loop.get("solver") == "midpoint" else 20
    plain, model = Field(), cached(policy, steps)
    exact, first = sample(plain, 20, **loop), sample(model, 20, **loop)
    assert work(model) < 0.75 * work(plain)
    assert (first - exact).norm() < 0.1 * exact.norm()
    assert cache_dit.summary(model)[-1].steps == steps
    sample(model, 9, **loop)
    assert sample(model, 20, **loop).equal(first)


@each_policy
@pytest.mark.parametrize("guided", [(0, 0), (0, 1)])
@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_what_ran_before_leaves_no_trace(policy, guided, before):
    model = cached(policy)
    sample(model, **before, guided=guided)
    assert sample(model, 20, guided=guided).equal(sample(cached(policy), 20, guided=guided))
    assert not notes(model)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_a_block_cache_that_counts_still_finds_the_start(flag, before):
    policy, guided = POLICIES["blocks"] | {"enable_separate_cfg": flag}, (0, flag)
    model = cached(policy)
    sample(model, **before, guided=guided)
    assert sample(model, 20, guided=guided).equal(sample(cached(policy), 20, guided=guided))


@each_policy
def test_many_warm_up_requests_leave_no_trace(policy):
    model = cached(policy, steps=30)
    for seed in range(20):
        sample(model, 1, seed=seed)
    assert sample(model, 30).equal(sample(cached(policy, steps=30), 30))


@each_policy
def test_img2img_does_not_continue_an_aborted_request(policy):
    model = cached(policy)
    sample(model, 20, stop=4)
    assert sample(model, 20, seed=1, strength=0.6).equal(sample(cached(policy), 20, seed=1, strength=0.6))


class Rising(Field):
    def forward(self, x, t, text):
        return super().forward(x, 1000 * (1 - t.min()), text)


def per_token(time, given):
    return torch.cat([torch.full((2, 1), given), time[:, None].expand(2, 5)], 1)


@each_policy
@pytest.mark.parametrize(
    ("model", "time"),
    [
        (Field, lambda t: t.bfloat16()),
        (Field, lambda t: t.long()),
        (Field, lambda t: per_token(t, 0.0)),
        (Rising, lambda t: 1 - t / 1000),
        (Rising, lambda t: per_token(1 - t / 1000, 1.0)),
    ],
    ids=["bf16", "long", "per token", "rising", "rising per token"],
)
def test_timesteps_in_any_form_give_the_same_steps(policy, model, time):
    loop = {"shift": 30, "guided": (0, 1)}  # with this shift, most timesteps tie in bf16
    usual, other = cached(policy, 40), cached(policy, 40, model)
    sample(usual, 40, **loop)
    sample(other, 5, time=time, **loop)
    sample(other, 40, time=time, **loop)
    (expected, found) = (cache_dit.summary(each)[-1] for each in (usual, other))
    assert (found.steps, found.computed_steps, found.notes) == (40, expected.computed_steps, [])


@pytest.mark.parametrize("solver", ["euler", "heun"])
def test_a_loop_wholly_in_bf16_is_followed(solver):
    model, plain, loop = cached({"speedup": 2}, 30), Field(), {"solver": solver, "shift": 12, "guided": (0, 1)}
    with torch.inference_mode():
        result, exact = (
            sample(m, 30, dtype=torch.bfloat16, time=torch.Tensor.bfloat16, **loop) for m in (model, plain)
        )
    assert cache_dit.summary(model)[0].steps == 30 and work(model) < 0.55 * work(plain) and not notes(model)
    assert (result - exact).float().norm() < 0.03 * exact.float().norm()


def test_a_timestep_may_be_a_number_and_come_first():
    class Ode(Field):
        def forward(self, t, x):
            return super().forward(x, torch.tensor(1000 * t), TEXTS[0])[0]

    model = cached({"speedup": 2}, model=Ode)
    for steps in (3, 20):
        x = torch.randn(2, 8)
        for step in range(steps):
            x = x - model(1 - step / 20, x) / 20
    assert len(cache_dit.summary(model)[0].computed_steps) == 10


def test_with_no_timestep_calls_are_counted():
    model = cached({"speedup": 2}, model=lambda: torch.nn.Linear(2, 2).requires_grad_(False))
    for _ in range(60):
        model(torch.randn(2))
    assert (cache_dit.summary(model)[0].steps, cache_dit.summary(model)[0].work) == (20, 10)


@pytest.mark.parametrize("loop", [{"solver": "heun"}, {"solver": "midpoint"}, {"windows": 2, "guided": (0.3, 0.6)}])
def test_a_speedup_of_1_is_exact(loop):
    assert sample(cached({"speedup": 1}), 20, **loop).equal(sample(Field(), 20, **loop))


def euler(model, steps, noise=0.0, guided=lambda step: False):
    """With `noise`, that share of it is renewed at each step."""
    generator, sigmas = torch.Generator().manual_seed(0), 3 / (2 + 1 / torch.linspace(1, 0, steps + 1))
    x = torch.randn(2, 3, 8, 8, generator=generator)
    for step, (sigma, after) in enumerate(itertools.pairwise(sigmas)):
        slope = model(x.clone(), 1000 * sigma, TEXTS[0])[0]
        if guided(step):
            slope = 3 * slope - 2 * model(x.clone(), 1000 * sigma, TEXTS[1])[0]
        fresh = noise * torch.randn(x.shape, generator=generator)
        x = (1 - after) * (x - sigma * slope) + after * ((1 - noise**2) ** 0.5 * (x + (1 - sigma) * slope) + fresh)
    return x


def test_the_dial_repays_its_errors():
    exact, fewer, result = euler(Field(), 24), euler(Field(), 12), euler(cached({"speedup": 2}, 24), 24)
    assert (result - exact).norm() < (fewer - exact).norm() / 8  # extrapolation alone gets to a third


def test_guidance_at_every_other_step_runs_exactly_and_says_why():
    model, loop = cached({"speedup": 2}, 24), {"guided": lambda step: step % 2 == 0}
    result, exact = euler(model, 24, **loop), euler(Field(), 24, **loop)
    assert (result - exact).norm() < 0.01 * exact.norm() and "every other step" in notes(model)


class Overwriting(Field):
    def forward(self, x, timestep, text):
        output = super().forward(x, timestep, text)
        x.zero_()
        return output


class Listed(Field):
    def forward(self, xs, timestep, text):
        return [Field.forward(self, x, timestep, text)[0] for x in xs]


class WithVariance(Field):
    def forward(self, x, timestep, text):
        return (torch.cat([super().forward(x, timestep, text)[0], torch.ones_like(x)], 1),)


@pytest.mark.parametrize("kind", [Overwriting, WithVariance])
def test_the_forecast_finds_the_latents_that_an_output_answers(kind):
    model = cached({"speedup": 2}, model=kind)
    result = euler(lambda *args: (model(*args)[0][:, :3],), 20, noise=0.3)
    torch.testing.assert_close(result, euler(cached({"speedup": 2}), 20, noise=0.3))


def test_each_sample_of_a_list_is_forecast_as_in_a_batch():
    model = cached({"speedup": 2}, model=Listed)
    result = euler(lambda x, *args: (torch.cat(model(list(x.split(1)), *args)),), 20, noise=0.3)
    torch.testing.assert_close(result, euler(cached({"speedup": 2}), 20, noise=0.3))


def test_more_steps_than_declared_are_reported():
    model = cached({"speedup": 2}, steps=10)
    sample(model, 20)
    assert "more timesteps than num_inference_steps=10" in notes(model)


@each_policy
def test_windows_that_move_run_exactly_and_say_why(policy):
    model = cached(policy)
    for _ in range(2):
        assert sample(model, 20, rolled=True).equal(sample(Field(), 20, rolled=True))
        assert "windows move" in notes(model) and cache_dit.summary(model)[-1].computed_steps == list(range(20))
    assert sample(model, 20).equal(sample(cached(policy), 20))


@each_policy
def test_a_window_that_moves_is_noticed_among_batch_mates_that_stay(policy):
    def run(model):
        x = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        for step in range(20):
            x[3] = x[3].roll(1, 2)
            x = x - model(x, torch.tensor(1000.0 - 50 * step), TEXTS[0])[0] / 20
        return x

    model = cached(policy)
    assert run(model).equal(run(Field())) and "windows move" in notes(model)


@pytest.mark.parametrize("name", ["steps", "layers"])
def test_frames_at_several_timesteps_run_exactly_and_say_why(name):
    model, loop = cached(POLICIES[name]), {"time": lambda t: t[:, None] * torch.tensor([1, 0.9, 0.8])}
    assert sample(model, 20, **loop).equal(sample(Field(), 20, **loop))
    assert "several timesteps" in notes(model) and cache_dit.summary(model)[0].steps == 20


@each_policy
def test_too_many_windows_run_exactly_and_say_why(policy):
    model = cached(policy, steps=6)
    assert sample(model, 6, windows=18).equal(sample(Field(), 6, windows=18))
    assert "over 16 times" in notes(model) and cache_dit.summary(model)[-1].steps == 6


@each_policy
def test_requests_that_take_turns_run_exactly_and_say_why(policy):
    def run(model):
        latents = list(torch.randn(2, 64, 8, generator=torch.Generator().manual_seed(0)))
        for step in range(10):
            for index, start in enumerate((1000, 600)):
                latents[index] = (
                    latents[index] - model(latents[index], torch.tensor(start - 50 * step), TEXTS[0])[0] / 20
                )
        return torch.stack(latents)

    model = cached(policy)
    assert run(model).equal(run(Field())) and "take turns" in notes(model)


@each_policy
def test_each_thread_has_its_own_generation(policy):
    model, together = cached(policy), threading.Barrier(2, timeout=60)

    def in_step(t):
        together.wait()
        return t

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: sample(model, 20, seed=seed, time=in_step), range(2)))
    assert all(result.equal(sample(cached(policy), 20, seed=seed)) for seed, result in enumerate(results))


def test_a_model_that_its_caller_sharded_decides_from_the_timestep_alone():
    def computed(**loop):
        model = cached({"speedup": 2})
        model._is_parallelized = True
        sample(model, 20, **loop)
        return cache_dit.summary(model)[0].computed_steps

    assert computed(rolled=True) == computed() != list(range(20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declared", "loop"), [*((20, loop) for loop in LOOPS.values()), (12, {}), (50, {})], ids=[*LOOPS, "12", "50"]
)
def test_a_trained_model_stays_as_close_as_with_half_the_steps(declared, loop):
    model = load("wan").transformer
    text, _, no_text, _ = reference.embeddings(0, 2, "cpu")

    def video(steps):
        with reference.work_meter(model) as meter:
            return (sample(model, steps, texts=(text, no_text), side=20, **loop) / 2 + 0.5).clamp(0, 1), meter[0]

    (exact, full), (fewer, _) = video(20), video(10)
    cache_dit.enable_cache(model, speedup=2, num_inference_steps=declared)
    result, done = video(20)
    assert reference.psnr(exact, result) > reference.psnr(exact, fewer) - 1 and full / done > 1.5


@pytest.mark.parametrize("name", ["steps", "layers"])
@pytest.mark.parametrize("tokens", [(), (5,)])
def test_samples_at_different_timesteps_run_uncached_and_say_what_to_use(name, tokens):
    def time(t):
        return (t * (t / 1000) ** torch.arange(2)).view(2, *[1] * len(tokens)).expand(2, *tokens)

    model = cached(POLICIES[name])
    assert sample(model, 20, time=time).equal(sample(Field(), 20, time=time))
    assert "wrap_scheduler" in notes(model) and cache_dit.summary(model)[0].reasons == ["mixed_timesteps"]
    assert sample(model, 20).equal(sample(cached(POLICIES[name]), 20)) and not notes(model)


def test_samples_in_a_list_may_be_at_different_timesteps_too():
    def serve(model):
        xs, paces = list(torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))), torch.tensor([1, 0.5])
        for step in range(20):
            outputs = model(xs, 1000 - 50 * step * paces, TEXTS[0])
            xs = [x - pace * output / 20 for x, pace, output in zip(xs, paces, outputs, strict=True)]
        return torch.stack(xs)

    model = cached(POLICIES["steps"], model=Listed)
    assert serve(model).equal(serve(Listed())) and "wrap_scheduler" in notes(model)


@pytest.mark.parametrize("requests", [[(0, 10), (0, 20)], [(0, 20), (5, 20)], [(0, 8), (4, 10), (10, 20)]])
def test_requests_that_have_shared_a_batch_stay_uncached_while_others_come_and_go(requests):
    def serve(model):
        latents = torch.randn(len(requests), 32, 8, generator=torch.Generator().manual_seed(0))
        for tick in range(max(map(sum, requests))):
            live = [i for i, (first, steps) in enumerate(requests) if first <= tick < first + steps]
            first, steps = torch.tensor(requests)[live].T
            latents[live] -= model(latents[live], 1000 * (1 - (tick - first) / steps), TEXTS[0])[0] / steps.view(
                -1, 1, 1
            )
        return latents[-1]

    model = cached(POLICIES["steps"])
    assert serve(model).equal(serve(Field())) and "wrap_scheduler" in notes(model)
    assert sample(model, 20).equal(sample(cached(POLICIES["steps"]), 20)) and not notes(model)


def test_a_model_that_turns_gradients_off_by_itself_keeps_the_cache():
    model, x = cached(POLICIES["steps"]).requires_grad_(), torch.ones(2, 8)
    model.forward = torch.no_grad()(model.forward)
    with torch.enable_grad():
        for t in torch.linspace(1000, 50, 20):
            x = x - model(x, t, TEXTS[0])[0] / 20
    assert work(model) == 10 and not notes(model)


@each_policy
@pytest.mark.parametrize("trained", ["weights", "prompt", "hook"])
@pytest.mark.parametrize("first", [0, 19])
def test_gradients_that_pass_the_latents_by_reach_their_end(policy, trained, first):
    def gradient(model):
        x, text = torch.randn(2, 8, generator=torch.Generator().manual_seed(0)), TEXTS[0].clone()
        gain = torch.ones(8)  # an adapter that is no part of the model
        model.blocks[1].attn.register_forward_hook(lambda module, inputs, output: gain * output)
        leaf = {"weights": model.blocks[1].attn.weight, "prompt": text, "hook": gain}[trained].requires_grad_()
        for step, t in enumerate(torch.linspace(1000, 50, 20)):
            with torch.set_grad_enabled(step >= first):
                x = x - model(x.detach(), t, text)[0] / 20
        return torch.autograd.grad(x.square().sum(), leaf)[0]

    model = cached(policy)
    found, true = gradient(model), gradient(Field())
    assert (found - true).norm() <= (0.2 if first else 0) * true.norm()
    assert cache_dit.summary(model)[-1].reasons == ["gradients"]
