"""The block cache: its decision rule, and skipping blocks inside real models' own `forward`."""

import itertools

import diffusers
import pytest
import torch
from torch import nn

import cache_dit
from benchmarks.models import reference, zoo
from cache_dit import DBCacheConfig, trees
from cache_dit.caching.blocks.decision import CachedContextManager
from tests.support import loops
from tests.support.cases import build, counted, load, replay, transformer_calls


def always(**settings):
    """Skips every call after the first."""
    return DBCacheConfig(**{"Fn_compute_blocks": 1, "max_warmup_steps": 1, "residual_diff_threshold": 1.0} | settings)


@torch.no_grad()
def measured(model, inputs):
    """A call's output, and the FLOPs of its linear layers. torch's FLOP counter fails on flex attention."""
    flops = []
    layers = [part for part in model.modules() if isinstance(part, nn.Linear)]
    hooks = [part.register_forward_hook(lambda m, _, y: flops.append(2 * y.numel() * m.in_features)) for part in layers]
    output = model(**inputs)
    for hook in hooks:
        hook.remove()
    return list(trees.tensors(output).values()), sum(flops)


def assert_skips_and_agrees(model, inputs, **settings):
    exact, whole = measured(model, inputs)
    cache_dit.enable_cache(model, cache_config=always(**settings))
    torch.testing.assert_close(measured(model, inputs)[0], exact, rtol=0, atol=0)
    for _ in range(2):
        skipped, flops = measured(model, inputs)
        torch.testing.assert_close(skipped, exact, rtol=1e-4, atol=1e-4)
        assert flops < whole


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*zoo.MODELS, *zoo.BEYOND}))
def test_with_unchanged_inputs_a_skipped_call_equals_a_computed_one_and_costs_less(name):
    assert_skips_and_agrees(*build(name))


@pytest.mark.parametrize(("first", "last"), [(1, 1), (3, 2), (4, 0), (5, 6), (8, 0)])
def test_the_skipped_blocks_may_lie_anywhere_in_a_joined_stack(first, last):
    pipe = load("flux")
    ((_, inputs),) = transformer_calls(pipe, 1)
    assert_skips_and_agrees(pipe.transformer, inputs, Fn_compute_blocks=first, Bn_compute_blocks=last)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, x, t):
        return x + self.mix(x * t).tanh()


class Homemade(nn.Module):
    """Not from diffusers. With `dense`, it reads every layer's output, so that no stretch of them can be skipped."""

    def __init__(self, dense=False):
        super().__init__()
        self.dense, self.trunk = dense, nn.ModuleDict({"stages": nn.ModuleList(Layer() for _ in range(5))})

    def forward(self, x, t):
        seen = [x := layer(x, t) for layer in self.trunk["stages"]]
        return sum(seen) if self.dense else x


def test_a_class_from_outside_diffusers_needs_no_registration():
    assert_skips_and_agrees(Homemade(), {"x": torch.randn(2, 3, 8), "t": torch.tensor(0.5)})


def test_blocks_may_be_held_in_a_sequential():
    model = nn.Sequential(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))))
    assert_skips_and_agrees(model, {"input": torch.randn(2, 3, 8)})


@torch.no_grad()
def test_a_model_that_cannot_skip_blocks_runs_exactly_and_gives_the_reason_once(caplog):
    model, x = Homemade(dense=True), torch.randn(2, 3, 8)
    exact = [model(x * t, t) for t in range(4)]
    cache_dit.enable_cache(model, cache_config=always())
    assert all(model(x * t, t).equal(exact[t]) for t in range(4))
    assert caplog.text.count("Homemade cannot skip its middle blocks") == 1
    assert cache_dit.summary(model)[-1].cached_steps == []


class LongSkip(Homemade):
    """`use` combines the last layer's output with the second's. With `late`, the last layer is given that instead."""

    def __init__(self, use, late):
        super().__init__()
        self.use, self.late = use, late

    def forward(self, x, t):
        *early, last = self.trunk["stages"]
        seen = [x := layer(x, t) for layer in early]
        return last(self.use(x, seen[1]), t) if self.late else self.use(last(x, t), seen[1])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, middle: (x + middle).nan_to_num(),
        lambda x, middle: x + middle.nan_to_num(),
        lambda x, middle: torch.where(middle > 0, x, 0),
        lambda x, middle: x * 2 if middle.abs().mean() > 0 else x,
        lambda x, middle: torch._assert(middle.isfinite().all(), "NaN") or x,
        lambda x, middle: x * middle.histc().sum(),
    ],
)
@torch.no_grad()
def test_a_long_skip_is_found_even_if_no_nan_comes_out(use, late, caplog):
    model, x = LongSkip(use, late), torch.randn(2, 3, 8)
    exact = [model(x, t) for t in (3, 2, 1)]
    cache_dit.enable_cache(model, cache_config=always(Bn_compute_blocks=int(late)))
    assert all(model(x, t).equal(exact[3 - t]) for t in (3, 2, 1))
    assert caplog.text.count("LongSkip cannot skip its middle blocks") == 1


@torch.no_grad()
def test_the_skip_check_runs_no_block_and_changes_neither_inputs_nor_random_state():
    class Noisy(Homemade):
        def forward(self, x, t):
            return super().forward(x.add_(1), t) + torch.rand(())

    def run():
        torch.manual_seed(0)
        runs.clear()
        return model(x := torch.ones(2, 3, 8), 1), x, torch.rand(()), len(runs)

    model, runs = Noisy(), []
    for layer in model.trunk["stages"]:
        layer.register_forward_hook(lambda *_: runs.append(True))
    expected = run()
    cache_dit.enable_cache(model, cache_config=always(Fn_compute_blocks=2))
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert run()[-1] == 2


@torch.no_grad()
def test_a_model_that_counts_its_calls_does_not_count_the_skip_check(caplog):
    class Counting(Homemade):
        count = 0  # on the class, as TeaCache's scripts put it

        def forward(self, *args):
            self.count += 1
            return super().forward(*args) * self.count

    model, x = Counting(), torch.ones(1, 4, 8)
    once = Homemade.forward(model, x, 1)
    cache_dit.enable_cache(model, cache_config=always())
    torch.testing.assert_close([model(x, 1) for _ in range(3)], [once, 2 * once, 3 * once])
    assert "cannot skip" not in caplog.text


def test_a_model_without_blocks_is_refused_with_the_line_to_write():
    with pytest.raises(ValueError, match=r"cache_dit\.register\(Layer, blocks="):
        cache_dit.enable_cache(Layer(), cache_config=always())


@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
def test_threshold_zero_is_bit_identical(name):
    pipe = load(name)
    exact, whole = counted(pipe, steps=4)
    cache_dit.enable_cache(pipe, cache_config=always(residual_diff_threshold=0, Bn_compute_blocks=1))
    cached, work = counted(pipe, steps=4)
    assert cached.equal(exact) and work == whole


@pytest.mark.parametrize("threshold", [0, 1])
def test_controlnet_residuals_are_counted_once(threshold):
    pipe = load("flux")
    if not hasattr(diffusers, "FluxControlNetModel"):
        pytest.skip("this diffusers has no ControlNet for Flux")
    model, ((_, inputs),) = pipe.transformer, transformer_calls(pipe, 1)
    shape = (*inputs["hidden_states"].shape[:2], model.inner_dim)
    inputs |= {
        f"controlnet_{kind}_samples": [torch.randn(shape), torch.randn(shape)] for kind in ("block", "single_block")
    }
    if threshold:
        assert_skips_and_agrees(model, inputs)
    else:
        exact, _ = measured(model, inputs)
        cache_dit.enable_cache(model, cache_config=always(residual_diff_threshold=0))
        assert all(measured(model, inputs)[0][0].equal(exact[0]) for _ in range(3))


@pytest.fixture(scope="module")
def calls():
    return transformer_calls(load("flux"), 12)


@pytest.mark.parametrize(
    ("settings", "trace"),
    [
        ({}, "110000000000"),
        ({"max_warmup_steps": 0}, "100000000000"),
        ({"max_warmup_steps": 8, "warmup_interval": 3}, "100100100000"),
        ({"max_continuous_cached_steps": 2}, "110010010010"),
        ({"max_cached_steps": 3}, "110001111111"),
        ({"num_inference_steps": 4}, "110011001100"),
        ({"force_refresh_step_hint": 5}, "110001100000"),
        ({"force_refresh_step_hint": 5, "force_refresh_step_policy": "repeat"}, "110001100011"),
        ({"enable_separate_cfg": True}, "111100000000"),
        (
            {
                "max_warmup_steps": 8,
                "steps_computation_mask": [1, 0, 1, 0, 1],
                "steps_computation_policy": "static",
                "max_continuous_cached_steps": 1,
            },
            "101010000000",
        ),
    ],
)
def test_warm_up_limits_and_masks(calls, settings, trace):
    model = cache_dit.enable_cache(load("flux").transformer, cache_config=always(**{"max_warmup_steps": 2} | settings))
    assert replay(model, calls)[1] == trace


def test_it_skips_while_the_first_residual_is_near_that_of_the_last_computed_call(calls):
    model, probes = load("flux").transformer, []
    hook = model.transformer_blocks[0].register_forward_hook(
        lambda _, args, kwargs, output: probes.append(output[1] - kwargs["hidden_states"]), with_kwargs=True
    )
    replay(model, calls)
    hook.remove()
    last, expected, distances = probes[0], "1", {}
    for step, probe in enumerate(probes[1:], 1):
        distances[str(step)] = ((last - probe).abs().mean() / last.abs().mean()).item()
        skips = distances[str(step)] < 0.3
        last, expected = (last, expected + "0") if skips else (probe, expected + "1")
    assert "01" in expected
    cache_dit.enable_cache(model, cache_config=always(residual_diff_threshold=0.3))
    assert replay(model, calls)[1] == expected
    assert cache_dit.summary(model)[-1].residual_diffs == pytest.approx(distances)
    assert f"{min(distances.values()):.3f} to {max(distances.values()):.3f}" in str(cache_dit.summary(model))


def test_separate_guidance_calls_keep_separate_caches_with_no_flag():
    pipe = load("wan")
    exact = reference.generate(pipe, 0, 16)
    cache_dit.enable_cache(pipe, cache_config=always(max_warmup_steps=4, max_continuous_cached_steps=1))
    cached, work = counted(pipe, steps=16)
    stats = cache_dit.summary(pipe)[-1]
    assert stats.cached_steps == stats.cfg_cached_steps == [4, 6, 8, 10, 12, 14]
    assert work == 20 and reference.psnr(exact, cached) > 28


def test_both_branches_share_one_distance_also_where_a_server_measures_it(monkeypatch):
    def similarity(self, t1, t2, *, threshold, **_):
        self.add_residual_diff(distance := next(distances))
        return distance < threshold

    distances = itertools.cycle([0.1, 0.9])
    monkeypatch.setattr(CachedContextManager, "similarity", similarity)
    settings = {"max_warmup_steps": 2, "residual_diff_threshold": 0.5, "cfg_diff_compute_separate": False}
    pipe = cache_dit.enable_cache(loops.Pipeline(), cache_dit.DBCacheConfig(Fn_compute_blocks=1, **settings))
    pipe(8)
    stats = cache_dit.summary(pipe)[-1]
    assert stats.cached_steps == stats.cfg_cached_steps == [2, 4, 6]
