"""The forecasters, on values whose future is known."""

import diffusers
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cache_dit
from benchmarks.models import reference
from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.forecaster import Forecaster, sample_size
from cache_dit.caching.steps.prior import WINDOW, ErrorTracker
from cache_dit.caching.steps.schedule import get_schedule
from cache_dit.caching.storage import DAMPING, LinearForecaster, TensorStore

SAMPLE = torch.zeros(1, 2, 3)


def flow(steps, count):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(steps)
    solver = schedulers.describe(scheduler, 0, steps)
    return Forecaster(solver, get_schedule(solver.sigmas, count, SAMPLE.numel()))


def answers(forecaster, outputs, start=0, computed=None):
    computed = computed or forecaster.computed
    return torch.stack([
        forecaster.observe(i, output, SAMPLE) if i in computed else forecaster.forecast(i, SAMPLE)
        for i, output in enumerate(outputs, start)
    ])  # fmt: skip


def curve(forecaster):
    levels = torch.tensor(forecaster.solver.sigmas[:-1], dtype=torch.float32)
    return (levels[:, None] * torch.linspace(0.5, 2, 6)).sin().view(-1, *SAMPLE.shape)


def landing(forecaster, outputs):
    return torch.tensordot(torch.tensor(forecaster.solver.response[-1], dtype=torch.float32), outputs, 1)


def test_sums_accumulate_in_float32_and_leave_their_terms_alone():
    big, small = torch.full((2,), 256.0, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
    assert weighted_sum([1, 0.5, -1], [big, small, big]).tolist() == [0.5, 0.5]
    alone = torch.ones(2)
    weighted_sum([2], [alone])
    assert alone.tolist() == [1, 1]
    assert weighted_sum([1, 0], [alone, alone * torch.nan]).equal(alone)


def test_a_history_extends_a_damped_line_through_its_last_two_values():
    history = LinearForecaster(store := TensorStore())
    for step, value in ((0, 100.0), (2, 1.0), (4, 3.0)):
        history.record(step, torch.tensor([value], dtype=torch.float16))
    assert history.forecast(6).equal(torch.tensor([3 + 2 * DAMPING], dtype=torch.float16))
    assert store.nbytes == 4


def test_repaying_lands_far_closer_than_any_forecast_was():
    forecaster = flow(40, 10)
    outputs = curve(forecaster)
    given = answers(forecaster, outputs)
    assert (landing(forecaster, given) - landing(forecaster, outputs)).norm() < 0.1 * (given - outputs).norm(
        dim=(2, 3)
    ).max()


def test_the_steps_before_the_first_stretch_are_untouched():
    forecaster = flow(40, 20)
    outputs = curve(forecaster)
    assert answers(forecaster, outputs)[:2].equal(outputs[:2])


def test_after_forgetting_nothing_earlier_counts():
    results = []
    for earlier in (1, -50):
        forecaster = flow(40, 10)
        outputs = curve(forecaster)
        answers(forecaster, earlier * outputs[:20])
        forecaster.forget()
        assert not forecaster.nbytes
        results.append(answers(forecaster, outputs[20:], 20, forecaster.computed | {20}))
    assert results[0].equal(results[1])


def test_steps_may_be_computed_and_skipped_out_of_turn():
    forecaster = flow(40, 10)
    outputs = curve(forecaster)
    given = answers(forecaster, outputs, computed=set(range(0, 40, 3)))
    assert torch.allclose(landing(forecaster, given), landing(forecaster, outputs), atol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_answers_have_the_models_dtype_and_keep_its_learned_variance(dtype):
    forecaster = flow(12, 4)
    outputs = torch.cat([curve(forecaster), torch.full((12, *SAMPLE.shape), 0.25)], dim=2).to(dtype)
    given = answers(forecaster, outputs)
    assert given.dtype == dtype
    assert given[:, :, 2:].equal(outputs[:, :, 2:])


@pytest.mark.parametrize("steps", [20, 500])
def test_a_few_latents_are_held_however_long_the_loop(steps):
    forecaster = flow(steps, steps // 2)
    answers(forecaster, curve(forecaster))
    assert forecaster.nbytes == WINDOW * SAMPLE.nbytes


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.UniPCMultistepScheduler(solver_order=3),
        diffusers.EulerAncestralDiscreteScheduler(),
        diffusers.HeunDiscreteScheduler(),
    ],
    ids=type,
)
def test_in_a_long_loop_old_errors_are_not_read_again_and_still_count(scheduler):
    scheduler.set_timesteps(100)
    solver = schedulers.describe(scheduler, 0, len(scheduler.timesteps))
    missed = np.random.default_rng(0).normal(size=(solver.steps, 3))
    tracker = ErrorTracker(solver, missed)
    for step in range(solver.steps - 1):
        expected = solver.response[step + 2, :step] @ missed[:step]
        np.testing.assert_allclose(tracker.drift(step, step + 2), expected, rtol=0, atol=1e-4)
        tracker.record(step, np.zeros((1, 3)))
    assert solver.steps - tracker._merged < 30


def test_a_value_that_passes_through_zero_brings_no_advice():
    forecaster = flow(40, 10)
    levels = torch.tensor(forecaster.solver.sigmas[:-1], dtype=torch.float32)
    answers(forecaster, (levels - levels[sorted(forecaster.computed)[6]]).view(-1, 1, 1, 1) + SAMPLE)
    assert forecaster.advice() is None


class Reads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.overloadpacket.__name__ in ("_local_scalar_dense", "equal", "nonzero", "is_nonzero")
        return operation(*args, **(kwargs or {}))


def test_no_value_is_read_on_the_host_on_a_skipped_step():
    pipe, reads = cache_dit.enable_cache(reference.load("flux"), speedup=4), []
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *args, **kwargs: (step(*args, **kwargs), reads.append(mode.count))[0]
    with Reads() as mode:
        reference.generate(pipe, 0, 16, batch=2)
    assert {reads[i] - reads[i - 1] for i in cache_dit.summary(pipe)[0].cached_steps} == {0}


@pytest.mark.parametrize("steps", [12, 100])
def test_a_computed_step_reads_the_device_once(steps, monkeypatch):
    forecaster, reads, cpu = flow(steps, steps // 3), [], torch.Tensor.cpu
    outputs = curve(forecaster)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: reads.append(tensor) or cpu(tensor))
    with Reads() as mode:
        answers(forecaster, outputs)
    assert (len(reads), mode.count) == (steps // 3, 0)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_forecast_needs_no_data_on_the_host(batch, monkeypatch):
    forecaster, latents = flow(12, 4), torch.randn(batch, 2, 3)
    forecaster.observe(0, latents, latents)
    for name in ("cpu", "numpy", "tolist", "item"):
        monkeypatch.setattr(torch.Tensor, name, None)
    assert not forecaster.should_compute(1)
    assert forecaster.forecast(1, latents).isfinite().all()


def test_a_samples_weights_follow_its_own_values_and_no_batch_mates():
    def run(*outputs):
        forecaster, batch = flow(40, 10), torch.cat(outputs, 1)
        sample = torch.zeros_like(batch[0])
        return torch.stack([
            forecaster.observe(i, output, sample) if forecaster.should_compute(i) else forecaster.forecast(i, sample)
            for i, output in enumerate(batch)
        ])  # fmt: skip

    smooth = curve(flow(40, 10))
    rough = smooth + 0.1 * torch.randn(smooth.shape, generator=torch.Generator().manual_seed(0))
    together = run(smooth, rough, torch.full_like(smooth, torch.nan), 0 * smooth)
    torch.testing.assert_close(together[:, :2], torch.cat([run(smooth), run(rough)], 1))
    assert not together[:, 3].any()
    # With the same weights for every sample, forecasts would be linear in the outputs.
    assert not torch.allclose(run(smooth) + run(rough), run(smooth + rough), atol=1e-3)


@pytest.mark.parametrize(("shape", "size"), [((2, 4, 8, 8), 256), ((3, 768), 768), ((4096, 64), 4096 * 64), ((5,), 5)])
def test_tokens_with_no_batch_axis_are_one_sample(shape, size):
    assert sample_size(torch.empty(shape)) == size


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("batch", [1, 2])
def test_no_skipped_step_waits_for_the_gpu(batch):
    pipe = cache_dit.enable_cache(reference.load("flux").to("cuda"), speedup=3)
    reference.generate(pipe, 0, 12)
    step, skipped = pipe.scheduler.step, cache_dit.summary(pipe)[0].cached_steps

    def strict(*args, **kwargs):
        result = step(*args, **kwargs)
        torch.cuda.set_sync_debug_mode("error" if pipe.scheduler.step_index in skipped else "default")
        return result

    pipe.scheduler.step = strict
    try:
        assert reference.generate(pipe, 0, 12, batch).isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_values_that_cannot_be_forecast_bring_advice_even_after_forgetting():
    smooth, erratic = flow(40, 20), flow(40, 20)
    outputs = curve(smooth)
    answers(smooth, outputs)
    assert smooth.advice() is None
    outputs[sorted(erratic.computed)[5]] *= 10
    answers(erratic, outputs)
    erratic.forget()
    assert "Use speedup=1.3, or 20 steps" in erratic.advice()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_output_that_is_not_finite_is_reported(value):
    forecaster = flow(40, 20)
    outputs = curve(forecaster)
    outputs[sorted(forecaster.computed)[5], 0, 0, 0] = value
    answers(forecaster, outputs)
    assert "not finite" in forecaster.advice()
