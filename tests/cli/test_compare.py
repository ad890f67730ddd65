"""The figures of a comparison are those that a user gets by running its lines of code."""

import itertools
import json
import signal
import sys
import types
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import cache_dit
from benchmarks import launch
from benchmarks.models import reference
from cache_dit.cli import loading
from cache_dit.tuning import measure
from cache_dit.tuning.requests import SeededRequest
from tests.cli.support import TINY, figures


@pytest.fixture(scope="module")
def by_hand():
    """Runs a setting's line of code, and gives the picture and the passes over the blocks."""
    pipe = diffusers.FluxPipeline.from_pretrained(loading.DEMO)

    def run(setting, prompt, seed):
        cache_dit.disable_cache(pipe)
        if setting["code"].startswith("cache_dit."):
            exec(setting["code"], {"cache_dit": cache_dit, "pipe": pipe})
        else:
            assert setting["code"] == f"pipe(..., num_inference_steps={setting['steps']})"
        call = {"height": 32, "width": 32, "max_sequence_length": 8, "num_inference_steps": setting["steps"]}
        with reference.work_meter(pipe.transformer) as work:
            made = pipe(prompt, **call, generator=torch.Generator().manual_seed(seed), output_type="pt")
        return made.images, round(work[0])

    return run


def check(found, by_hand):
    """Every sample's PSNR and work, against a run by hand."""
    uncached, *others = found["settings"].values()
    for i, (prompt, seed) in enumerate(zip(found["prompts"], found["seeds"], strict=True)):
        exact, _ = by_hand(uncached, prompt, seed)
        for setting in others:
            picture, work = by_hand(setting, prompt, seed)
            assert setting["samples"][i]["psnr"] == pytest.approx(reference.psnr(exact, picture), abs=0.01)
            assert setting["samples"][i]["calls"] == len(setting["computed_steps"]) == work


def on_generation(monkeypatch, number, action):
    """Do `action` to the result of one generation. The warm-up is number 0."""
    count, original = itertools.count(), measure.generate

    def generate(*args, **kwargs):
        made = original(*args, **kwargs)
        if next(count) == number:
            action(made)
        return made

    monkeypatch.setattr(measure, "generate", generate)


def test_each_speedup_stands_beside_fewer_steps_at_the_same_cost(compare, by_hand):
    done = compare("--steps", 12, "--speedup", 4, 2, 2, "--seed", 5)
    found = figures(Path("out"))
    assert (done.status, found["complete"], found["seeds"]) == (0, True, [5, 6])
    work = {name: setting["work_speedup"] for name, setting in found["settings"].items()}
    assert list(work.items()) == [("uncached", 1), ("2x cached", 2), ("6 steps", 2), ("4x cached", 4), ("3 steps", 4)]
    check(found, by_hand)
    cached = found["settings"]["2x cached"]
    assert sorted(cached["computed_steps"] + cached["skipped_steps"]) == list(range(12))
    assert cached["worst_psnr"] == min(sample["psnr"] for sample in cached["samples"])
    assert 0 < cached["cache_bytes"] < cached["peak_bytes"]
    assert f"{cached['psnr']:.1f} dB" in next(line for line in done.out.splitlines() if line.startswith("2x cached"))
    assert "10/10" in done.err  # the progress bar


@pytest.mark.slow
def test_calibration_saves_a_plan_fitted_on_other_seeds(compare, by_hand, monkeypatch):
    seeds, calibrate = set(), cache_dit.calibrate

    def watched(pipe, *args, **kwargs):
        with pipe.transformer.register_forward_pre_hook(lambda *_: seeds.add(torch.initial_seed())):
            return calibrate(pipe, *args, **kwargs)

    monkeypatch.setattr(cache_dit, "calibrate", watched)
    assert compare("--steps", 8, "--calibrate").status == 0
    found = figures(Path("out"))
    assert seeds == set(found["calibration_seeds"])
    assert seeds and seeds.isdisjoint(found["seeds"])
    assert "Plan.load('out/plan-2x.json')" in found["settings"]["2x calibrated"]["code"]
    check(found, by_hand)


@pytest.mark.slow
def test_min_psnr_names_a_setting_and_its_code(compare):
    done = compare("--min-psnr", 10)
    found = figures(Path("out"))
    best = found["settings"][found["fastest"]]
    assert best["work_speedup"] == 2
    assert f"is {best['name']} " in done.out
    assert best["code"] in done.out
    assert "No faster setting holds 99 dB" in compare("--min-psnr", 99).out


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("number", "kept"), [(3, [1, 1]), (5, [2, 1, 1])])
def test_an_interrupted_run_keeps_what_it_finished(compare, monkeypatch, stop, number, kept):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts deaf to it
    on_generation(monkeypatch, number, lambda _: signal.raise_signal(stop))
    done = compare("--steps", 4, "--min-psnr", 1)
    signal.signal(signal.SIGINT, before)
    found = figures(Path("out"))
    assert (done.status, found["complete"], found["fastest"]) == (130, False, None)
    assert [len(setting["samples"]) for setting in found["settings"].values()] == kept
    assert "unfinished" in done.out
    assert Path("out/index.html").read_text(encoding="utf-8").count('class="tile"') == sum(kept)


@pytest.mark.slow
def test_the_figures_are_on_disk_after_every_run(compare, monkeypatch):
    seen = []
    on_generation(monkeypatch, 3, lambda _: seen.extend(figures(Path("out"))["settings"]))
    compare("--steps", 4)
    assert seen == ["uncached", "2x cached"]


@pytest.mark.slow
def test_nan_is_never_taken_for_a_good_result(compare, monkeypatch):
    on_generation(monkeypatch, 1, lambda made: made.pixels.fill_(torch.nan))
    assert "NaN; try another dtype" in compare("--steps", 4).err
    on_generation(monkeypatch, 2, lambda made: made.pixels.fill_(torch.nan))
    compare("--steps", 4)
    cached = figures(Path("out"))["settings"]["2x cached"]
    assert cached["worst_psnr"] < 10
    assert any("NaN" in note for note in cached["notes"])


@pytest.mark.slow
def test_a_run_that_fails_is_a_row_and_the_status_is_2(compare, monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError("out of memory")

    on_generation(monkeypatch, 2, run_out)
    done = compare("--steps", 4)
    found = figures(Path("out"))
    assert done.status == 2 and "error: 2x cached failed: OutOfMemoryError" in done.err
    assert found["complete"] and [len(row["samples"]) for row in found["settings"].values()] == [2, 0, 2]


@pytest.mark.slow
def test_a_file_that_cannot_run_here_is_a_row_and_fails_only_the_check(compare):
    Path("fp4.yaml").write_text("quantize_config: {quant_type: nvfp4}")
    flags = ("--steps", 2, "--speedup", 1, "--config", "fp4.yaml", "--min-psnr", 1)
    assert compare(*flags).status == 0 and figures(Path("out"))["settings"]["fp4.yaml"]["error"]
    assert compare(*flags, "--check").status == 1


@pytest.mark.parametrize("flag", ["--quantize", "--attention"])
def test_tune_refuses_a_misspelt_name_before_it_loads_the_weights(cli, monkeypatch, flag):
    monkeypatch.setattr(loading, "load_pipeline", lambda *_: pytest.fail("the weights were loaded"))
    assert "'flaot8'" in cli("tune", loading.DEMO, "--prompts", "prompts.txt", "--min-psnr", 30, flag, "flaot8").refusal


def test_a_warning_is_given_once_and_kept_in_the_report(compare, caplog):
    compare("--steps", 2, "--speedup", 5)
    (note,) = figures(Path("out"))["settings"]["5x cached"]["notes"]
    assert caplog.messages.count(note) == 1
    assert note in Path("out/index.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_listed_sigmas_are_thinned_for_fewer_steps(compare):
    compare("--steps", 4, "--set", "sigmas=[1, 0.7, 0.4, 0.1]")
    assert figures(Path("out"))["settings"]["2 steps"]["work_speedup"] == 2


@pytest.mark.slow
def test_img2img_takes_a_file_and_runs_part_of_its_steps(cli):
    Image.new("RGB", (32, 32), "red").save("red.png")
    flags = ("--prompts", "prompts.txt", "--steps", 8, "--speedup", 2, "--set", "image=red.png", "strength=0.5")
    assert cli("compare", loading.DEMO, *TINY, *flags).status == 0
    found = figures(Path("cache_dit_report"))
    assert (found["pipeline"], found["arguments"]["image"]) == ("FluxImg2ImgPipeline", "red.png")
    assert [len(setting["computed_steps"]) for setting in found["settings"].values()] == [4, 2, 2]


@pytest.mark.slow
def test_a_file_stands_beside_the_dial_at_its_cost(compare, by_hand):
    cache = "{Fn_compute_blocks: 1, max_warmup_steps: 2, residual_diff_threshold: 0.3, enable_taylorseer: true}"
    Path("$x_^$.yaml").write_text(f"cache_config: {cache}\nparallelism_config: {{ulysses_size: auto}}\n")
    assert compare("--steps", 12, "--speedup", 6, "--config", "$x_^$.yaml").status == 0
    found = figures(Path("out"))
    *_, theirs, dial = found["settings"].values()
    assert theirs["beside"] == dial["name"] and "parallelism_config" in theirs["notes"][0]
    assert 12 / theirs["work_speedup"] == pytest.approx(12 / dial["work_speedup"], abs=0.5)
    full = sum(by_hand(theirs, prompt, seed)[1] for seed, prompt in enumerate(found["prompts"])) / 2
    assert 12 / theirs["work_speedup"] == pytest.approx(full + (12 - full) / 12)  # a skip still runs 1 block of 12
    exact, _ = by_hand(found["settings"]["uncached"], found["prompts"][1], 1)
    for setting in (theirs, dial):
        picture, _ = by_hand(setting, found["prompts"][1], 1)
        assert setting["samples"][1]["psnr"] == pytest.approx(reference.psnr(exact, picture), abs=0.01)
    stages = [dial[f"{name}_seconds"] for name in measure.STAGES]
    assert min(stages) > 0 and sum(stages) < dial["seconds"]


@pytest.mark.slow
def test_each_request_of_a_file_has_its_own_pictures_steps_and_seed(cli):
    Path("inputs").mkdir()
    Image.new("RGB", (32, 32), "red").save("inputs/red.png")
    Image.new("L", (32, 32), "white").save("inputs/all.png")
    files = {"image": "red.png", "mask_image": "all.png", "strength": 1}
    lines = [files | {"prompt": "a red boot", "num_inference_steps": 4}, files | {"prompt": "a bag", "seed": 3}]
    Path("inputs/requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ("--requests", "inputs/requests.jsonl", "--steps", 6, "--speedup", 2, "--seed", 7)
    assert cli("compare", loading.DEMO, *TINY, *flags).status == 0
    found = figures(Path("cache_dit_report"))
    assert (found["pipeline"], found["seeds"]) == ("FluxInpaintPipeline", [7, 3])
    calls = {name: [sample["calls"] for sample in row["samples"]] for name, row in found["settings"].items()}
    assert calls == {"uncached": [4, 6], "2x cached": [2, 3], "2x fewer steps": [2, 3]}


@pytest.mark.slow
def test_the_whole_of_a_file_is_measured_and_checked(compare, by_hand):
    pytest.importorskip("torchao")
    Path("int8.yaml").write_text("quantize_config: {quant_type: int8_weight_only}")
    done = compare("--steps", 4, "--config", "int8.yaml", "--min-psnr", 99, "--check")
    row = figures(Path("out"))["settings"]["int8.yaml"]
    assert row["work_speedup"] == 1 and 20 < row["psnr"] < 99
    assert "int8_weight_only" in done.out and "int8_weight_only" in Path("out/index.html").read_text(encoding="utf-8")
    assert done.status == 1 and "missed by int8.yaml, 2x cached" in done.err


@pytest.mark.slow
def test_check_judges_only_the_settings_that_were_named(cli):
    Path("exact.yaml").write_text("speedup: 1")
    flags = (loading.DEMO, *TINY, "--prompts", "prompts.txt", "--steps", 2, "--min-psnr", 99, "--check")
    assert cli("compare", *flags, "--config", "exact.yaml").status == 0
    assert cli("compare", *flags).status == 1


@pytest.mark.slow
def test_tune_saves_a_file_that_compare_finds_to_hold(cli):
    flags = (loading.DEMO, *TINY, "--prompts", "prompts.txt", "--steps", 8, "--min-psnr", 25)
    done = cli("tune", *flags, "--out", "new/fast.yaml", "--no-compile", "--quantize", "none", "--attention", "none")
    assert done.status == 0 and "load_configs('new/fast.yaml')" in done.out
    assert str(loading.DEMO) in Path("new/fast.yaml").read_text()
    assert cli("compare", *flags, "--config", "new/fast.yaml", "--speedup", 1, "--check").status == 0
    row = figures(Path("cache_dit_report"))["settings"]["new/fast.yaml"]
    assert row["work_speedup"] > 1 and f"(worst {row['worst_psnr']:.1f})" in done.out


@pytest.mark.slow
def test_a_saved_plan_is_a_config_too(compare, by_hand):
    assert compare("--steps", 8, "--calibrate").status == 0
    assert compare("--steps", 8, "--config", "out/plan-2x.json", "--out", "again").status == 0
    found = figures(Path("again"))
    assert list(found["settings"]) == ["uncached", "out/plan-2x.json", "2x cached", "4 steps"]
    check(found, by_hand)


@pytest.mark.slow
def test_a_config_that_does_not_fit_the_model_is_refused_before_any_run(compare):
    Path("big.yaml").write_text("Fn_compute_blocks: 99")
    done = compare("--config", "big.yaml")
    assert done.status == 2 and "--config big.yaml" in done.err and "Warming up" not in done.err


@pytest.mark.slow
def test_a_lora_and_compilation_hold_for_every_setting(compare, monkeypatch):
    torch.manual_seed(0)
    pipe, layer = diffusers.FluxPipeline.from_pretrained(loading.DEMO), "transformer.transformer_blocks.0.attn.to_v"
    width = pipe.transformer.inner_dim
    weights = {f"{layer}.lora_A.weight": torch.randn(2, width), f"{layer}.lora_B.weight": torch.randn(width, 2) / 9}
    save_file(weights, "style.safetensors")
    graphs, made, compile_function = [], [], torch.compile

    def backend(graph, _):
        return lambda *args: graphs.append(graph) or graph(*args)

    monkeypatch.setattr(
        torch, "compile", lambda *args, **given: compile_function(*args, **given | {"backend": backend})
    )
    on_generation(monkeypatch, 1, made.append)
    assert compare("--lora", "style.safetensors=0.5", "--compile", "--steps", 4).status == 0
    found = figures(Path("out"))
    assert (found["loras"], found["compiled"]) == ([["style.safetensors", 0.5]], True) and graphs

    def picture():
        call = {"prompt": found["prompts"][0], "height": 32, "width": 32, "max_sequence_length": 8}
        return measure.generate(pipe, SeededRequest(call, 0).with_steps(4)).pixels

    first = made[0].pixels
    plain = picture()
    pipe.load_lora_weights("style.safetensors", adapter_name="style")
    pipe.set_adapters("style", 0.5)
    torch.testing.assert_close(first, picture(), atol=1e-4, rtol=0)
    assert (first - plain).abs().max() > 0.01

    save_file({key.replace("transformer.", "other.", 1): value for key, value in weights.items()}, "other.safetensors")
    assert "other.safetensors" in compare("--lora", "other.safetensors").err.splitlines()[-1]


@pytest.mark.slow
def test_under_torchrun_the_ranks_share_the_work_and_the_first_reports(compare):
    Path("theirs.yaml").write_text("{Fn_compute_blocks: 1, max_warmup_steps: 2, residual_diff_threshold: 0.3}")
    flags = ["--config", "theirs.yaml", "--set", "true_cfg_scale=2", "negative_prompt=a bag"]
    assert compare(*flags).status == 0
    alone = figures(Path("out"))
    flags += ["--prompts", "prompts.txt", "--steps", 6, "--speedup", 2, "--out", "two", "--device", "cpu", *TINY]
    program = map(str, ["-m", "cache_dit", "compare", loading.DEMO, *flags])
    printed = launch.torchrun(*program, cwd=Path.cwd(), PYTHONPATH=str(launch.ROOT))
    found = figures(Path("two"))
    assert printed.count("Wrote") == 1 and found["ranks"] == 2 and list(found["settings"]) == list(alone["settings"])
    for name, setting in list(found["settings"].items())[1:]:
        assert setting["work_speedup"] == pytest.approx(alone["settings"][name]["work_speedup"])
        assert setting["psnr"] == pytest.approx(alone["settings"][name]["psnr"], abs=0.1)
    assert found["settings"]["uncached"]["samples"][0]["calls"] < alone["settings"]["uncached"]["samples"][0]["calls"]


def test_a_pipeline_without_prompts(cli):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=2, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained("model")
    assert "takes no prompt" in cli("compare", "model", "--prompts", "prompts.txt").refusal
    assert cli("compare", "model", "--steps", 4, "--speedup", 2, "--set", "batch_size=2").status == 0
    assert [setting["work_speedup"] for setting in figures(Path("cache_dit_report"))["settings"].values()] == [1, 2, 2]


@pytest.mark.slow
def test_lpips_joins_the_figures(compare, monkeypatch):
    """The real network is a download, so its stand-in scores the root of the squared error."""

    class Network(torch.nn.Module):
        def forward(self, a, b, normalize):
            assert normalize and a.shape == (1, 3, 32, 32)
            return (a - b).square().mean().sqrt()

    monkeypatch.setitem(sys.modules, "lpips", types.SimpleNamespace(LPIPS=lambda **_: Network()))
    assert "LPIPS" in compare("--steps", 4, "--lpips").out
    sample = figures(Path("out"))["settings"]["2 steps"]["samples"][0]
    assert sample["lpips"] == pytest.approx(10 ** (-sample["psnr"] / 20))
    assert "<th>LPIPS</th>" in Path("out/index.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", [(), ("--cpu-offload",)])
def test_on_a_gpu(compare, flags):
    assert compare("--device", "cuda", "--steps", 12, *flags).status == 0
    found = figures(Path("out"))
    assert found["dtype"] in ("bfloat16", "float16")
    assert found["settings"]["2x cached"]["psnr"] > 25
    assert found["settings"]["uncached"]["peak_bytes"] > 2 * 10**6  # the transformer's weights
