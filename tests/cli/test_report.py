"""The page, and the verdict that it shows."""

import base64
import html
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

from cache_dit.cli import main
from cache_dit.tuning import report
from cache_dit.tuning.compare import Comparison
from cache_dit.tuning.results import Result, Sample
from tests.cli.support import figures, save_wan

MARKUP = '<b id="mine">a "red" boot</b> & {{ 6 * 7 }} </script> $x_1$ 靴'


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """The folder of a comparison of five frames."""
    out = tmp_path_factory.mktemp("video")
    (out / "prompts.txt").write_text(MARKUP, encoding="utf-8")
    flags = ["--steps", 4, "--speedup", 2, "--height", 32, "--width", 64, "--prompts", out / "prompts.txt"]
    settings = ["num_frames=5", "max_sequence_length=8", f"negative_prompt={MARKUP}"]
    assert main(list(map(str, ["compare", save_wan(out / "wan"), *flags, "--out", out, "--set", *settings]))) == 0
    return out


def page(folder):
    return (folder / "index.html").read_text(encoding="utf-8")


def decoded(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def test_the_page_needs_no_other_file(video):
    targets = re.findall(r'(?:src|href)="([^"]*)"', page(video))
    assert targets
    assert all(target.startswith("data:") for target in targets)
    assert not re.search(r"https?://|url\(|@import", page(video))


def test_prompts_and_arguments_stay_text(video):
    assert "<b id=" not in page(video)
    assert html.unescape(page(video)).count(MARKUP) == 2
    assert figures(video)["prompts"] == [MARKUP]


def test_it_holds_every_frame_strip_and_line_of_code(video):
    frames = re.findall(r'src="(data:image/webp[^"]*)"', page(video))
    assert [decoded(frame).size for frame in frames] == [(64, 32)] * 5 * (3 + 2)  # 3 results, 2 differences
    strips = re.findall(r'class="strip".*?</span>', page(video), re.S)
    for setting, strip in zip(figures(video)["settings"].values(), strips, strict=True):
        assert [i for i, cell in enumerate(strip.split("<i")[1:]) if '"on"' in cell] == setting["computed_steps"]
        assert f"<code>{setting['code']}</code>" in page(video)


def test_guided_calls_count_as_one_step(video):
    cached = figures(video)["settings"]["2x cached"]
    assert (cached["samples"][0]["calls"], len(cached["computed_steps"]), cached["work_speedup"]) == (4, 2, 2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_opens_the_viewer_and_plays_the_video(video, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += ["--window-size=1280,2400", "--virtual-time-budget=500", "--dump-dom"]
    done = subprocess.run(["chromium", *flags, (video / "index.html").as_uri()], capture_output=True, timeout=120)
    shown = done.stdout.decode()
    assert '<div class="viewer">' in shown
    assert '<b class="chosen">2x cached</b>' in shown
    assert re.search("<output>[2-5] / 5</output>", shown)


def test_a_picture_is_lossless_and_its_difference_is_taken_before_rounding():
    exact = torch.randint(255, (2, 1, 3, 200, 100), generator=torch.Generator().manual_seed(0)) / 255
    made = report.encode(exact + 0.001, exact)
    assert (made["width"], made["height"]) == (200, 200)
    assert decoded(made["frames"][0]).tobytes() == report.to_image(torch.cat(list(exact[:, 0]), -1)).tobytes()
    assert decoded(made["differences"][0]).tobytes() != decoded(report.encode(exact, exact)["differences"][0]).tobytes()


def test_a_batch_too_wide_for_the_format_is_shrunk():
    assert decoded(report.encode(torch.zeros(17, 1, 3, 4, 1024), None)["frames"][0]).width == report.WEBP_SIDE


@pytest.mark.slow
def test_a_full_page_keeps_the_figures_of_later_prompts(compare, monkeypatch):
    monkeypatch.setattr(report, "MOST_BYTES", 1)
    compare("--steps", 4)
    _, first, second = page(Path("out")).split('class="card result"')
    assert (first.count("<img"), second.count("<img"), second.count(" dB")) == (5, 0, 2)
    assert "left out" in second


@pytest.mark.parametrize(
    ("least", "fastest"), [(20, "4x cached"), (29, "4x cached"), (30, "int8"), (35, "2x cached"), (45, "uncached")]
)
def test_the_fastest_setting_must_hold_on_its_worst_prompt(least, fastest):
    uncached = Sample(0, 8, {}, 8, 8, 0, 0)

    def result(name, work, seconds, *scores, **settings):
        samples = [Sample(0, seconds, {}, work, work, 0, 0, {"psnr": psnr}, uncached=uncached) for psnr in scores]
        return Result(settings, name, samples=samples)

    rows = [result("1x cached", 8, 7, 100, 100), result("2x cached", 4, 4, 50, 40), result("2 steps", 2, 1, 25, 25)]
    rows += [result("4x cached", 2, 2, 60, 29), result("int8", 8, 3, 31, 31, quantize_config="int8_per_row")]
    rows += [result("slow", 8, 9, 99, 99, compile=True), result("failed", 1, 1)]
    comparison = Comparison.__new__(Comparison)
    comparison[:], comparison.uncached = rows, Result({}, "uncached", samples=[uncached])
    assert comparison.fastest(least).name == fastest
