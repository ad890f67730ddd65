"""How many steps are computed, and which."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cache_dit.caching.steps.schedule import budget, get_schedule

SMALL, LARGE = 1024, 2**18


def shifted(steps, shift):
    even = np.linspace(1, 0, steps + 1)
    return shift * even / (1 + (shift - 1) * even)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 200), st.floats(1, 300), st.floats(0.1, 20), st.integers(0, 10**8))
def test_the_budget_is_met_exactly_and_starts_with_the_first_step(steps, speedup, shift, size):
    said = []
    count = budget(steps, speedup, lambda code, text: said.append(text))
    assert count == max(1, int(steps / speedup + 1e-9))
    assert bool(said) == (speedup > steps + 1e-6 or count < min(4, steps))
    computed = get_schedule(shifted(steps, shift), count, size)
    assert len(computed) == count
    assert {0} <= computed <= set(range(steps))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([0, 0.2, 0.5, 1]), min_size=2, max_size=30), st.data())
def test_levels_may_repeat_rise_or_stand_still(levels, data):
    count = data.draw(st.integers(1, len(levels) - 1))
    computed = get_schedule(np.array(levels), count, SMALL)
    assert len(computed) == count
    assert computed <= set(range(len(levels) - 1))


def test_the_default_fades_from_half_to_nothing():
    shares = [budget(steps, None, lambda *_: None) / steps for steps in range(1, 61)]
    assert set(shares[:8]) == {1}
    assert all(0.5 < share < 1 for share in shares[8:19])
    assert all(0.47 < share <= 0.5 for share in shares[19:])


@pytest.mark.parametrize(
    ("steps", "speedup", "advice"), [(12, 4, "speedup=3 "), (10, 3, "speedup=2.5 "), (3, 2, "speedup=1 ")]
)
def test_under_four_computed_steps_it_names_a_speedup_that_gives_more(steps, speedup, advice):
    said = []
    budget(steps, speedup, lambda code, text: said.append(text))
    assert advice in said[0].split("Use")[1]


@pytest.mark.parametrize("speedup", [1.5, 3, 40])
@pytest.mark.parametrize("steps", range(1, 14))
def test_each_setting_that_a_note_names_ends_that_note(steps, speedup):
    said = []
    budget(steps, speedup, lambda code, text: said.append(text))
    for text in said:
        assert " 1 steps" not in text and "speedup=1 or less" not in text
        (least,) = re.findall(r"min_computed_steps=(\d+)", text)
        budget(steps, speedup, pytest.fail, int(least))
        for slower in re.findall(r"Use speedup=([\d.]+)", text):
            budget(steps, float(slower), pytest.fail)


@pytest.mark.parametrize(
    ("steps", "speedup", "least", "count"), [(4, 3, 6, 4), (4, 3, 2, 2), (12, 3, 6, 6), (30, 3, 6, 10), (8, None, 9, 8)]
)
def test_a_least_count_raises_the_budget_in_silence(steps, speedup, least, count):
    assert budget(steps, speedup, pytest.fail, least) == count


@pytest.mark.parametrize("size", [LARGE, 20 * LARGE])
def test_a_large_latent_is_computed_early_as_in_the_searches_on_flux_1(size):
    computed = sorted(get_schedule(shifted(50, 3.16), 10, size))
    assert np.less_equal(computed[:5], [0, 1, 3, 7, 14]).all()  # LeMiCa's
    assert computed[-1] >= 42  # DPCache's
    assert computed[3] < sorted(get_schedule(shifted(50, 3.16), 10, SMALL))[3] / 2


def test_gaps_are_widest_in_the_middle():
    gaps = np.diff(sorted(get_schedule(shifted(100, 1), 20, SMALL)))
    assert max(gaps[2], gaps[-1]) < gaps[10]


def test_the_schedule_follows_the_noise_levels():
    lingering, hurried = (np.mean(list(get_schedule(shifted(50, shift), 10, SMALL))) for shift in (8, 1))
    assert lingering > hurried + 3


@pytest.mark.parametrize("count", range(1, 20))
def test_no_work_is_spent_on_a_last_step_of_no_width(count):
    assert 19 not in get_schedule(np.append(shifted(19, 3), 0), count, SMALL)
