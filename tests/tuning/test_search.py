"""The search's decisions, on made-up scores and times. Real times would make these tests a matter of luck."""

import math
import random

import pytest
from tqdm import tqdm

from cache_dit.tuning import search, tune
from cache_dit.tuning.results import Kind, Result, Sample
from cache_dit.tuning.runner import fewer_steps
from cache_dit.tuning.settings import OPTIMIZATIONS, spelled

INT8, FP8 = "quantize_config='int8_per_row'", "quantize_config='float8_per_row'"


class Table:
    """In place of a `Runner`: `psnr(settings, count, index)` and `seconds(settings)` say what a run does."""

    pipe, warm_up_work, metrics, is_first = None, 1, {"psnr": None}, True

    def __init__(self, requests, steps, psnr, seconds):
        self.requests, self.steps, self.psnr, self.seconds = [None] * requests, [steps] * requests, psnr, seconds
        self.work, self.pipeline_calls, self.ranks = requests * steps, requests, self
        samples = [Sample(i, steps, {"transformer": steps}, steps, steps, 0, 0) for i in range(requests)]
        self.uncached = Result({}, "uncached", Kind.UNCACHED, samples=samples)

    def largest(self, *values):
        return list(values)

    def is_warm(self, *_):
        return True

    def described(self):
        return {}

    def check_settings(self, settings):
        return "not installed: torchao" if settings.get("quantize_config") == "float8_per_row" else None

    def failure_of(self, action, lead=""):
        return action()

    def run(self, result, index):
        count = fewer_steps(self.steps[index], result.settings["speedup"])
        self.work += count
        result.computed_steps = list(range(count))
        result.samples.append(Sample(index, 1, {}, 1, count, 0, 0, {"psnr": self.psnr(result.settings, count, index)}))

    def step_seconds(self, settings, index, count):
        self.work += count + 1
        return [self.seconds(settings) for _ in range(count)]


def tuned(table, open_keywords=OPTIMIZATIONS[:2], **fixed):
    found = search.Search(table, search.Floor(30, None), math.inf, tqdm(disable=True))
    try:
        found.run(fixed, open_keywords)
    except search.SearchStopped as reason:
        return tune._tuned(found, [], str(reason))
    return tune._tuned(found, [], None)


@pytest.mark.parametrize("requests", [1, 2, 5, 19])
def test_it_finds_the_fewest_steps_within_its_budget_though_fidelity_is_uneven(requests):
    for seed in range(100):
        draw = random.Random(seed)
        steps, level = draw.choice([4, 8, 20, 28, 50, 150]), draw.uniform(25, 65)
        hardness = [draw.gauss(0, 5) for _ in range(requests)]
        scores = {
            count: [level + 12 * math.log2(count / steps) + own + draw.gauss(0, 1) for own in hardness]
            for count in range(1, steps)
        }
        table = Table(requests, steps, lambda _, count, index, scores=scores: scores[count][index], None)
        best = tuned(table, [])
        assert table.work <= 6 * requests * steps
        assert best.worst_psnr >= 30 and len(best.samples) == requests
        fewest = min((count for count in scores if min(scores[count]) >= 30), default=steps)
        assert best.stopped or fewer_steps(steps, best.settings["speedup"]) == fewest
        assert not best.stopped or requests * 6 < steps
        assert fewer_steps(steps, best.settings["speedup"]) == fewest or fewest in best.untried
        assert ("not all were tried" in str(best)) == bool(best.untried)


def test_a_count_that_has_held_is_kept_when_the_budget_ends_the_bisection():
    best = tuned(Table(1, 100, lambda _, count, index: count - 55, None), [])
    assert 85 < len(best.computed_steps) < 100 and best.stopped and 85 in best.untried


def test_a_pause_of_the_machine_does_not_shorten_the_search():
    paused, steady = (Table(1, 28, psnr_with(0), None) for _ in range(2))
    paused.uncached.samples[0].seconds = 10_000
    assert tuned(paused, []).stopped is tuned(steady, []).stopped is None and paused.work == steady.work


def psnr_with(loss):
    """The floor needs 10 steps, or with quantisation `loss` more."""
    return lambda settings, count, index: 20 + count + index - loss * ("quantize_config" in settings)


@pytest.mark.parametrize(
    ("compiled", "quantized", "both", "loss", "kept", "dropped"),
    [
        (0.7, 3.0, 0.5, 1, {"compile", "quantize_config"}, {}),
        (0.7, 3.0, 0.5, 5, {"compile"}, {INT8: "too lossy"}),  # 15 steps of 0.5 are slower than 10 of 0.7
        (0.7, 3.0, 0.5, 99, {"compile"}, {INT8: "too lossy"}),
        (0.7, 3.0, 0.8, 0, {"compile"}, {INT8: "slower"}),
        (1.0, 3.0, 0.5, 1, {"compile", "quantize_config"}, {}),
        (1.2, 3.0, 0.5, 99, set(), {"compile=True": "slower", INT8: "too lossy"}),
        (1.0, 0.5, 0.5, 1, {"quantize_config"}, {"compile=True": "not measurably faster"}),
        (1.2, 3.0, 0.99, 0, set(), {"compile=True": "slower", INT8: "not measurably faster"}),
    ],
)
def test_it_spends_the_floor_where_that_buys_the_most_time(compiled, quantized, both, loss, kept, dropped):
    def seconds(settings):
        return [[1, quantized], [compiled, both]]["compile" in settings]["quantize_config" in settings]

    best = tuned(Table(5, 28, psnr_with(loss), seconds))
    assert best.settings.keys() - {"speedup"} == kept
    assert len(best.computed_steps) == 10 + loss * ("quantize_config" in kept)
    assert {name: why.partition(":")[0] for name, why in best.dropped.items()} == dropped | {FP8: "not installed"}


@pytest.mark.parametrize("lossy", [{"quantize_config": "int8_per_row"}, {"attention_backend": "sage"}])
@pytest.mark.parametrize("compiles", [True, False])
def test_of_fixed_settings_that_miss_the_floor_the_lossy_ones_are_dropped_first(lossy, compiles):
    def psnr(settings, count, index):
        return 20 + count - 99 * any(name in settings for name in [*lossy, *["compile"] * (not compiles)])

    best = tuned(Table(19, 28, psnr, None), [], compile=True, **lossy)
    assert best.settings == {"speedup": 2.8} | ({"compile": True} if compiles else {})
    assert list(best.dropped) == [spelled(lossy)] + ["compile=True"] * (not compiles)


def noisy(draw, gain):
    """A machine whose steps jitter by a tenth, and which others slow down by up to three times, in bursts."""
    load = [1.0]

    def seconds(settings):
        if draw.random() < 0.1:
            load[0] = draw.choice([1, 1, draw.uniform(1, 3)])
        return (gain if "compile" in settings else 1) * load[0] * (1 + draw.expovariate(10))

    return seconds


@pytest.mark.parametrize(("gain", "least", "most"), [(1.0, 0, 1), (0.5, 180, 200)])
def test_noise_keeps_no_useless_ingredient_and_seldom_hides_a_good_one(gain, least, most):
    tables = (Table(5, 28, psnr_with(0), noisy(random.Random(seed), gain)) for seed in range(200))
    assert least <= sum("compile" in tuned(table, ["compile"]).settings for table in tables) <= most
