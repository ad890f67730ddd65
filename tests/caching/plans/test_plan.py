"""Plan files, and plans that do not fit the call."""

import dataclasses
import json
import os
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cache_dit
from benchmarks.models import reference
from cache_dit import Plan
from cache_dit.caching.plans.bands import BANDS
from cache_dit.caching.plans.forecaster import MOST_EXTRAS
from cache_dit.caching.plans.plan import MOST_STEPS
from cache_dit.caching.plans.profile import MOST_LEVELS, MOST_TERMS, Profile
from cache_dit.caching.steps.prior import WINDOW
from tests.support.cases import counted, load, replay, transformer_calls

# Calibrated on the reference Flux at 12 steps. It is never regenerated: every later release must open and obey it.
FIXTURE = Path(__file__).parents[2] / "fixtures" / "plan-v1.json"
FIXTURE_2 = FIXTURE.with_name("plan-v2.json")  # likewise, on the reference PixArt at 12 steps and guidance 3


@pytest.fixture
def plan():
    return Plan.load(FIXTURE)


def edited(**changes):
    return json.dumps(json.loads(FIXTURE.read_bytes()) | changes).encode()


def edited_2(**changes):
    return json.dumps(json.loads(FIXTURE_2.read_bytes()) | changes).encode()


def with_profile(**changes):
    """Each change is a function of the field's own value."""
    profile = json.loads(FIXTURE_2.read_bytes())["profile"]
    return edited_2(profile=profile | {name: change(profile[name]) for name, change in changes.items()})


def with_table(name, change):
    return with_profile(**{name: lambda tables: [change(tables[0])]})


def with_first_weight(weight):
    weights = json.loads(FIXTURE.read_bytes())["weights"]
    weights[0][0][0] = weight
    return edited(weights=weights)


def said(caplog):
    return [record.message for record in caplog.records if record.name == "cache_dit"]


def test_a_version_1_file_gives_the_scheduler_the_sums_that_it_lists(plan, caplog):
    pipe, outputs, given = cache_dit.enable_cache(load("flux"), cache_config=plan), [], []
    pipe.transformer.register_forward_hook(lambda *call: outputs.append(call[-1][0]))
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda output, *args, **kwargs: given.append(output) or step(output, *args, **kwargs)
    reference.generate(pipe, 0, 12)
    data = json.loads(FIXTURE.read_bytes())
    assert (data["version"], said(caplog)) == (1, [])
    assert cache_dit.summary(pipe)[0].computed_steps == data["computed"]
    rows = [(row, outputs[: k + 1][-4:]) for k, stretch in enumerate(data["weights"]) for row in stretch]
    for answer, (row, known) in zip(given, rows, strict=True):
        assert answer.allclose(sum(weight * value for weight, value in zip(row, known, strict=True)), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "name", "steps", "pictures"),
    [
        ("plan-v1", "flux", 12, "plan-v1"),  # these two pictures are release 2.1.0's
        ("plan-v1-2.1.0", "flux", 20, "plan-v1"),
        ("plan-v2", "pixart", 12, "plan-v2"),
        ("plan-v2", "pixart", 15, "plan-v2"),
    ],
)
def test_a_file_gives_the_picture_that_it_gave(file, name, steps, pictures):
    kept = load_file(FIXTURE.with_name(f"{pictures}-pictures.safetensors"))
    pipe = cache_dit.enable_cache(load(name), cache_config=Plan.load(FIXTURE.with_name(f"{file}.json")))
    expected = kept[file if name == "flux" else str(steps)]
    torch.testing.assert_close(reference.generate(pipe, 0, steps), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(("file", "size"), [(FIXTURE, 2000), (FIXTURE_2, 20_000)])
def test_saving_and_loading_gives_an_equal_plan_in_a_small_file(file, size, tmp_path):
    (plan := Plan.load(file)).save(str(tmp_path / "plan.json"))
    assert Plan.load(tmp_path / "plan.json") == plan
    assert json.loads((tmp_path / "plan.json").read_bytes()) == json.loads(file.read_bytes())
    assert [file.stat().st_size < size for file in tmp_path.iterdir()] == [True]


def test_the_largest_plan_that_calibrate_can_make_is_under_200_kb(tmp_path):
    steps, number = MOST_STEPS, -12.345678
    table, levels = [[[-0.123456] * MOST_TERMS] * MOST_LEVELS] * BANDS, np.linspace(1, 0, MOST_LEVELS).round(6).tolist()
    weights = [[[number] * BANDS * (min(step + 1, WINDOW) + MOST_EXTRAS)] for step in range(steps)]
    profile = Profile("velocity", levels, table, table, table)
    call = steps, tuple(range(steps)), {}, [0.123456] * (steps + 1), [number] * steps, weights
    Plan(1.0, "Model", "Scheduler", *call, profile).save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").stat().st_size < 200_000


def test_a_file_may_be_laid_out_and_spelt_otherwise_and_given_another_speed(tmp_path):
    data = json.loads(FIXTURE_2.read_bytes(), parse_float=lambda text: float(text) if float(text) else 0)
    (tmp_path / "plan.json").write_text(json.dumps(data | {"speedup": 2}, indent=4, sort_keys=True))
    assert Plan.load(tmp_path / "plan.json") == dataclasses.replace(Plan.load(FIXTURE_2), speedup=2)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(plan, tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    (path := tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        plan.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_saving_into_a_missing_folder_names_the_path(plan, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.plan\.json"):
        plan.save(tmp_path / "nowhere" / "plan.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(plan, tmp_path, encoding):
    (tmp_path / "plan.json").write_bytes(FIXTURE.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert Plan.load(tmp_path / "plan.json") == plan


BAD = {
    "truncated": lambda: FIXTURE.read_bytes()[:300],
    "truncated|empty": lambda: b"",
    "not valid JSON": lambda: b"\x80\x04pickle",
    "JSON.*recursion": lambda: b"[" * 100_000,
    "not a plan": lambda: b"[1]",
    "no format version": lambda: edited(version="1"),
    "version, 3, is newer": lambda: edited(version=3),
    "over 5 MB": lambda: FIXTURE.read_bytes() + b" " * 5_000_000,
    "lacks speedup": lambda: b'{"version": 1}',
    "weights of step 0.*finite.*nan": lambda: with_first_weight(float("nan")),
    "weights of step 0.*finite.*inf": lambda: with_first_weight(float("-inf")),
    r"weights of step 0.*1e\+300": lambda: with_first_weight(1e300),
    "weights of step 0.*'1'": lambda: with_first_weight("1"),
    "weights must be": lambda: edited(weights=[]),
    "weights of step 0 must be 1 rows": lambda: edited(computed=[0, 1, 2, 3]),
    "computed must be.*12": lambda: edited(computed=[0, 3, 6, 12]),
    r"computed must be.*\[1, ": lambda: edited(computed=[1, 3, 6, 9]),
    r"computed must be.*\[0, 3, 3": lambda: edited(computed=[0, 3, 3, 9]),
    "levels must be 14": lambda: edited(steps=13),
    "speedup.*0.5": lambda: edited(speedup=0.5),
    "steps must be.*1 or more": lambda: edited(steps=0, computed=[], levels=[], widths=[], weights=[]),
    "sizes must be": lambda: edited(sizes={"num_layers": "3"}),
    "lacks profile": lambda: edited(version=2),
    "its profile lacks kind": lambda: edited_2(profile=None),
    "uses_profile must be": lambda: edited_2(uses_profile="no"),
    r"kind must be.*\[\]": lambda: with_profile(kind=lambda kind: []),
    "levels must be.*falling": lambda: with_profile(levels=lambda levels: levels[::-1]),
    "levels must be.*between 1 and 0": lambda: with_profile(levels=lambda levels: [2, *levels[1:]]),
    "values must be 1 tables of 12": lambda: with_table("values", lambda rows: rows[1:]),
    r"values must be.*\[\]": lambda: with_profile(values=lambda rows: []),
    "latents must be.*equally long": lambda: with_table("latents", lambda rows: [row[1:] for row in rows]),
    "guidance must be.*nan": lambda: with_table("guidance", lambda rows: [[float("nan"), *row[1:]] for row in rows]),
    "checksum, so it is damaged": lambda: with_table("values", lambda rows: [[0.5, *rows[0][1:]], *rows[1:]]),
    "checksum": lambda: edited_2(checksum=None),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_the_cause(cause, tmp_path):
    (tmp_path / "bad.json").write_bytes(BAD[cause]())
    with pytest.raises(ValueError, match=rf"bad\.json: .*({cause})"):
        Plan.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("name", "steps", "shift", "changes", "cause"),
    [
        ("pixart", 12, None, {}, "for a FluxTransformer2DModel, and this call has a PixArt"),
        ("flux", 12, None, {"sizes": {"num_layers": 19}}, "num_layers=19"),
        ("flux", 12, None, {"scheduler": "Other"}, "for a Other, and this call has a FlowMatchEuler"),
        ("flux", 9, None, {}, "for 12 steps, and this call has 9"),
        ("flux", 12, 2.0, {}, "other noise levels"),
        ("flux", 12, None, {"widths": (-0.1,) * 12}, "other settings of the scheduler"),
    ],
)
def test_a_plan_that_does_not_fit_gives_way_to_the_dial_and_says_so_once(
    plan, caplog, name, steps, shift, changes, cause
):
    pipe = load(name)
    if shift:
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    dial = reference.generate(cache_dit.enable_cache(pipe, speedup=plan.speedup), 0, steps)
    cache_dit.enable_cache(pipe, cache_config=dataclasses.replace(plan, **changes))
    assert all(reference.generate(pipe, 0, steps).equal(dial) for _ in range(2))
    (message,) = [text for text in said(caplog) if "plan" in text]
    assert cause in message
    assert "speedup=3" in message


def test_a_profile_of_another_model_gives_way_to_the_dial_and_says_so(caplog):
    pipe = load("flux")
    dial = reference.generate(cache_dit.enable_cache(pipe, speedup=2), 0, 8)
    cache_dit.enable_cache(pipe, Plan.load(FIXTURE_2), speedup=2)
    assert reference.generate(pipe, 0, 8).equal(dial)
    assert cache_dit.summary(pipe)[0].reasons == ["plan_mismatch"]
    assert "for a PixArtTransformer2DModel" in caplog.text


@pytest.mark.parametrize(
    ("settings", "count", "reasons"),
    [
        ({"speedup": 2.9}, 4, []),
        ({"speedup": 2}, 6, ["plan_mismatch"]),
        ({"min_computed_steps": 5}, 5, ["plan_mismatch"]),
    ],
)
def test_a_version_1_plan_serves_only_its_own_number_of_computed_steps(plan, settings, count, reasons):
    pipe = cache_dit.enable_cache(load("flux"), plan, **settings)
    assert counted(pipe, steps=12)[1] == count
    assert cache_dit.summary(pipe)[0].reasons == reasons


def test_a_plan_fits_any_batch_and_again_after_a_call_that_it_did_not(plan):
    pipe = cache_dit.enable_cache(load("flux"), cache_config=plan)
    reference.generate(pipe, 0, 6)
    assert counted(pipe, steps=12, batch=3)[1] == 4
    (stats,) = cache_dit.summary(pipe)
    assert (tuple(stats.computed_steps), stats.notes) == (plan.computed, [])


def test_a_bare_model_gets_the_dial_and_is_told(plan, caplog):
    pipe = load("flux")
    calls = transformer_calls(pipe, 12)
    cache_dit.enable_cache(pipe.transformer, cache_config=plan, num_inference_steps=12)
    assert replay(pipe.transformer, calls)[1].count("1") == 4
    (message,) = said(caplog)
    assert "bare model" in message
