"""`cache_dit.tune` on the trained pipelines. `test_search.py` has its decisions on made-up times and scores."""

import signal
import sys
import types

import pytest
import torch
import yaml

import cache_dit
from benchmarks import launch
from benchmarks.models import reference
from cache_dit import parallel
from cache_dit.caching.steps.dial import Dial
from cache_dit.tuning import search, settings
from tests.support import cases
from tests.tuning.support import STEPS_ONLY, on_call, picture, psnrs, raising, requests_for, state_of


@pytest.fixture
def pipe():
    return reference.load("flux")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "floor"), [("flux", 30), ("wan", 22)])
def test_it_finds_the_fewest_steps_that_hold_and_saves_them(name, floor, tmp_path, capsys):
    pipe = cases.load(name)
    requests, calls = requests_for(pipe, 2, 10), on_call(pipe, 0, None)
    best = cache_dit.tune(pipe, requests, min_psnr=floor, **STEPS_ONLY)
    assert len(calls) <= 6 * sum(sample.uncached.calls for sample in best.samples)
    assert "left" in capsys.readouterr().err
    count = len(best.computed_steps)
    assert 1 < count < 10 and best.work_speedup == 10 / count
    best.save(tmp_path / "fast.yaml")
    by_hand = psnrs(pipe, requests, cache_dit.load_configs(tmp_path / "fast.yaml"))
    assert floor <= best.worst_psnr == pytest.approx(min(by_hand), abs=0.01)
    assert min(psnrs(pipe, requests, {"speedup": 10 / (count - 1)})) < floor
    text = (tmp_path / "fast.yaml").read_text()
    assert yaml.safe_load(text) == {"cache_config": best.settings}
    for fact in (type(pipe).__name__, "cpu", f"torch {torch.__version__[:4]}", f"{best.psnr:.1f} dB", "1 in 3 new"):
        assert fact in text


@pytest.mark.parametrize("fixed", [{}, {"speedup": 2}])
def test_if_nothing_lossy_holds_the_settings_are_lossless(pipe, fixed, caplog):
    requests = requests_for(pipe, 1, 4)
    best = cache_dit.tune(pipe, requests, min_psnr=90, **STEPS_ONLY, **fixed)
    assert best.lossless and "lossless" in str(best) and "lossless" in caplog.text
    assert (best.worst_psnr, best.work_speedup, best.time_speedup) == (100, 1, 1)
    assert [reason.partition(":")[0] for reason in best.dropped.values()] == ["too lossy"]
    assert psnrs(pipe, requests_for(pipe, 1, 12), best.settings) == [100]


@pytest.mark.parametrize(
    ("fixed", "found"),
    [
        ({"speedup": 2}, {"speedup": 2}),
        ({"speedup": None}, {"speedup": 1}),
        ({"cache_config": False}, {"speedup": 1}),
        ({"min_computed_steps": 3}, {"speedup": 2, "min_computed_steps": 3}),
        ({"cache_config": Dial(min_computed_steps=3)}, {"speedup": 2, "min_computed_steps": 3}),
        ({"num_inference_steps": 6}, {"speedup": 6, "num_inference_steps": 6}),
        (cases.POLICIES["blocks"], cases.POLICIES["blocks"]),
    ],
)
def test_a_keyword_that_is_given_is_fixed(pipe, fixed, found):
    assert cache_dit.tune(pipe, requests_for(pipe, 1, 6), min_psnr=5, **STEPS_ONLY, **fixed).settings == found


@pytest.mark.slow
def test_ctrl_c_and_max_seconds_give_the_best_so_far(pipe):
    requests = requests_for(pipe, 2, 10)
    cache_dit.enable_cache(pipe, speedup=2)
    reference.generate(pipe, 0, 6)
    before, calls = state_of(pipe), on_call(pipe, 0, None)
    whole = cache_dit.tune(pipe, requests, min_psnr=30, **STEPS_ONLY)
    on_call(pipe, len(calls), raising(KeyboardInterrupt))
    best = cache_dit.tune(pipe, requests, min_psnr=30, **STEPS_ONLY)
    assert (best.settings, whole.stopped) == (whole.settings, None) and "interrupted" in str(best)
    calls.clear()
    best = cache_dit.tune(pipe, requests, min_psnr=30, max_seconds=0)
    assert best.lossless and "max_seconds" in best.stopped and len(calls) == 1
    assert state_of(pipe) == before


@pytest.mark.slow
def test_a_run_that_fails_after_a_count_has_held_is_told(pipe):
    requests, calls = requests_for(pipe, 1, 10), on_call(pipe, 0, None)
    whole = cache_dit.tune(pipe, requests, min_psnr=30, **STEPS_ONLY)
    on_call(pipe, len(calls), raising(torch.OutOfMemoryError))
    best = cache_dit.tune(pipe, requests, min_psnr=30, **STEPS_ONLY)
    assert best.settings == whole.settings and "OutOfMemoryError" in best.stopped


@pytest.mark.slow
def test_the_result_switches_off_what_the_pipeline_has_on(pipe):
    cache_dit.enable_cache(pipe, compile={"backend": "eager"})
    best = cache_dit.tune(pipe, requests_for(pipe, 1, 2), min_psnr=90, **STEPS_ONLY)
    assert best.settings == {"speedup": 1, "compile": False}


@pytest.mark.slow
def test_a_pipeline_whose_steps_cannot_be_skipped_says_why(pipe):
    scheduler = pipe.scheduler

    class Proxy:
        def __getattr__(self, name):
            return getattr(scheduler, name)

    pipe.scheduler = Proxy()
    best = cache_dit.tune(pipe, requests_for(pipe, 2, 4), min_psnr=5, compile=False, quantize_config=None)
    assert best.lossless and "scheduler" in best.dropped["speedup"]
    assert not best.dropped.get("attention_backend='auto'", "").startswith(("failed", "not tried"))


@pytest.mark.slow
def test_a_floor_in_lpips(pipe, monkeypatch):
    """The real network is a download, so this one scores the root of the squared error."""

    class Network(torch.nn.Module):
        def forward(self, a, b, normalize):
            return (a - b).square().mean().sqrt()

    monkeypatch.setitem(sys.modules, "lpips", types.SimpleNamespace(LPIPS=lambda **_: Network()))
    requests = requests_for(pipe, 1)
    best = cache_dit.tune(pipe, requests, max_lpips=10 ** (-30 / 20), **STEPS_ONLY)
    assert best.settings == cache_dit.tune(pipe, requests, min_psnr=30, **STEPS_ONLY).settings != {"speedup": 1}
    assert best.worst_lpips == pytest.approx(10 ** (-best.worst_psnr / 20))


@pytest.mark.slow
def test_calibration_learns_from_some_requests_and_its_plan_is_saved(pipe, tmp_path):
    requests, calls = requests_for(pipe, 3, 12), on_call(pipe, 0, None)
    best = cache_dit.tune(pipe, requests, min_psnr=30, calibrate=True, **STEPS_ONLY)
    assert len(calls) <= 6 * 3 * 12
    assert (best.fitted, best.miss_rate) == ([0], 1 / 3) and isinstance(best.settings["cache_config"], cache_dit.Plan)
    best.save(tmp_path / "old/fast.yaml")
    folder = (tmp_path / "old").rename(tmp_path / "moved")
    assert sorted(path.name for path in folder.iterdir()) == ["fast.plan.json", "fast.yaml"]
    by_hand = psnrs(pipe, requests, cache_dit.load_configs(folder / "fast.yaml"))
    assert [sample.scores["psnr"] for sample in best.samples] == pytest.approx(by_hand, abs=0.01)
    assert min(by_hand) >= 30
    again = cache_dit.tune(pipe, requests[:1], 99, **STEPS_ONLY | cache_dit.load_configs(folder / "fast.yaml"))
    assert again.lossless and "steps computed" not in str(again)  # the file fixes the speed, so no count is searched


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "needs a floor"),
        ({"min_psnr": "30"}, "min_psnr.*'30'"),
        ({"min_psnr": float("nan")}, "min_psnr.*nan"),
        ({"max_lpips": True}, "max_lpips.*True"),
        ({"min_psnr": 30, "max_seconds": -1}, "max_seconds.*-1"),
        ({"min_psnr": 30, "speedup": 0.5}, "speedup.*0.5"),
        ({"min_psnr": 30, "compiled": True}, "'compiled'"),
        ({"min_psnr": 30, "quantise_config": None}, "'quantise_config'"),
        ({"min_psnr": 30, "quantize_config": "int3"}, "int3"),
        ({"min_psnr": 30, "calibrate": True}, "two requests"),
    ],
)
def test_a_bad_argument_is_refused_before_the_model_runs(pipe, given, said):
    calls = on_call(pipe, 0, None)
    with pytest.raises((TypeError, ValueError), match=said):
        cache_dit.tune(pipe, requests_for(pipe, 1), **given)
    assert not calls


@pytest.mark.parametrize(
    "keywords",
    [
        {"speedup": 2.5, "min_computed_steps": 5, "compile": False, "attention_backend": "native"},
        cases.POLICIES["blocks"] | {"calibrator_config": cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=2)},
        {"cache_config": cache_dit.DBPruneConfig(Fn_compute_blocks=1, max_warmup_steps=2)},
    ],
)
def test_a_saved_file_gives_the_same_picture(pipe, keywords, tmp_path):
    settings.save(keywords, tmp_path / "a.yaml", ["a model called\ncompile: [\u2028 \x00 靴"])
    (request,) = requests_for(pipe, 1)
    given = picture(cache_dit.enable_cache(pipe, **keywords), request, 0)
    loaded = cache_dit.load_configs(tmp_path / "a.yaml")
    assert torch.equal(given, picture(cache_dit.enable_cache(pipe, **loaded), request, 0))


@pytest.mark.parametrize("keywords", [{"offload": True}, {"compile": {"backend": print}}])
def test_what_a_file_cannot_hold_is_refused(keywords, tmp_path):
    with pytest.raises(ValueError, match=r"cannot hold (offload|backend)="):
        settings.save(keywords, tmp_path / "a.yaml", [])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_settings_parallelism_is_measured_and_undone(pipe):
    requests = requests_for(pipe, 1, 4)

    def work(rank):
        (result,) = cache_dit.compare(
            pipe, requests, [{"parallelism_config": cache_dit.ParallelismConfig(ring_size=2)}]
        )
        return result.psnr, result.seconds, parallel.group_of(pipe)

    first, second = launch.on_ranks(2, work)
    assert first == second and first[0] > 80 and first[2] is None


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["none", "clock", "ctrl-c", "error"])
def test_ranks_take_the_same_decisions(pipe, trouble):
    """The trouble is on the second rank alone."""
    requests = requests_for(pipe, 2, 6)

    def work(rank):
        cache_dit.enable_parallelism(pipe)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank and trouble == "ctrl-c":
            on_call(pipe, 15, lambda: signal.raise_signal(signal.SIGINT))
        if rank and trouble == "error":
            search.Runner.uncached_pixels = lambda *_: raising(OSError("the disk is full"))()
        limit = 0 if rank and trouble == "clock" else None
        best = cache_dit.tune(pipe, requests, min_psnr=20, max_seconds=limit, compile=False, quantize_config=None)
        return (
            best.settings,
            best.stopped,
            str(best.seconds),
            list(best.dropped),
            str(best),
            reference.generate(pipe, 0, 2),
        )

    first, second = launch.on_ranks(2, work)
    assert first[:4] == second[:4] and torch.equal(first[-1], second[-1])
    said = {"none": "holds 20 dB on all", "clock": "max_seconds", "ctrl-c": "interrupted", "error": "disk is full"}
    assert said[trouble] in first[4]


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_every_ingredient_is_kept_or_has_a_reason(pipe):
    requests = requests_for(pipe.to("cuda", torch.bfloat16), 4, 20)
    before = picture(pipe, requests[0], 0)
    best = cache_dit.tune(pipe, requests, min_psnr=25)
    assert torch.equal(picture(pipe, requests[0], 0), before)
    for keyword in settings.OPTIMIZATIONS:
        assert keyword in best.settings or any(name.startswith(keyword) for name in best.dropped)
    assert not [reason for reason in best.dropped.values() if reason.startswith("failed")]
    assert min(psnrs(pipe, requests, best.settings)) > 24.5
