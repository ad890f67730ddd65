"""A comparison as a page that needs no other file, with its pictures. Slow imports wait until one is made."""

import base64
import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

import torch
from PIL import Image, ImageOps

from cache_dit.tuning.results import Kind

MOST_BYTES = 200 * 2**20  # of pictures in one page; later results keep only their figures
VIDEO_SIDE = 640
WEBP_SIDE = 16383  # the format's limit, which a batch side by side can pass
FULL_SCALE = 0.1  # the difference that shows at full brightness, the same in every picture
COLOURS = ("#000004", "#d8456c", "#fcfdbf")  # no difference, half scale, full scale
_MARKS = {
    Kind.CACHED.value: ("#2f7de1", "o-"),
    Kind.CALIBRATED.value: ("#1a9e6f", "D-"),
    Kind.CONFIG.value: ("#a05cd8", "^"),
    Kind.FEWER_STEPS.value: ("#d9822b", "s--"),
}
_INK = "#7d8590"  # legible on light and dark pages


class Pictures(TypedDict):
    """Each frame is a data URI. A batch stands side by side in one frame."""

    frames: list[str]
    differences: list[str]
    width: int
    height: int


def page(figures: dict[str, Any], verdict: tuple[str, str]) -> str:
    """From the figures of results.json, in which each setting also has its `pictures`."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cache_dit.tuning"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    measured = [setting for setting in figures["settings"] if not setting["error"]]
    return templates.get_template("report.html").render(
        figures,
        settings=measured,
        failed=[setting for setting in figures["settings"] if setting["error"]],
        verdict=verdict,
        chart=_chart(measured),
        colours={kind: colour for kind, (colour, _) in _MARKS.items()},
        scale={"MOST_BYTES": MOST_BYTES, "COLOURS": COLOURS, "FULL_SCALE": FULL_SCALE},
    )


def _chart(settings: list[dict[str, Any]]) -> str | None:
    """PSNR against measured speed. Without matplotlib the page has no chart."""
    if len(settings) < 2 or not find_spec("matplotlib"):
        return None
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for kind, (colour, style) in _MARKS.items():
        if points := [setting for setting in settings if setting["kind"] == kind]:
            points.sort(key=lambda point: point["work_speedup"])
            speed, mean, worst = ([point[key] for point in points] for key in ("time_speedup", "psnr", "worst_psnr"))
            axes.plot(speed, mean, style, color=colour, label=kind)
            axes.vlines(speed, worst, mean, color=colour, alpha=0.35, linewidth=3)
            for point, place in zip(points, zip(speed, mean, strict=True), strict=True):
                label = f"{point['speedup']:g}x" if point["speedup"] and "-" in style else Path(point["name"]).name
                offset = (-17, -12) if kind == Kind.CACHED.value else (5, 5)  # a plan's point is often right beside it
                axes.annotate(
                    label, place, xytext=offset, textcoords="offset points", color=colour, size=9, parse_math=False
                )
    axes.set_xlabel("Measured speed, times uncached", color=_INK)
    axes.set_ylabel("PSNR against uncached, dB", color=_INK)
    axes.margins(0.14)
    axes.grid(color=_INK, alpha=0.2)
    axes.tick_params(colors=_INK, length=0)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, columnspacing=1, frameon=False, labelcolor=_INK)
    data = io.BytesIO()
    figure.savefig(data, format="svg", transparent=True)
    return _data_uri("image/svg+xml", data.getvalue())


def to_image(frame: torch.Tensor) -> Image.Image:
    """From [C, H, W] in [0, 1]. Of a latent's many channels the first is shown."""
    frame = frame if len(frame) in (1, 3, 4) else frame[:1]
    return Image.fromarray((frame.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1).numpy())


def _data_uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def encode(pixels: torch.Tensor, uncached: torch.Tensor | None) -> Pictures:
    """From [batch, frames, C, H, W]. The difference is taken in floating point, before anything is compressed."""
    batch, length, _, height, width = pixels.shape
    video = length > 1
    frames, differences = [], []
    for i in range(length):
        frame = torch.cat(list(pixels[:, i]), -1)
        frames.append(_webp(to_image(frame), video, exactly=not video))
        if uncached is not None:
            error = (frame - torch.cat(list(uncached[:, i]), -1)).abs().amax(0, keepdim=True)
            none, half, full = COLOURS
            differences.append(_webp(ImageOps.colorize(to_image(error / FULL_SCALE), none, full, half), video))
    return Pictures(frames=frames, differences=differences, width=batch * width, height=height)


def _webp(image: Image.Image, video: bool, exactly: bool = False) -> str:
    image.thumbnail((VIDEO_SIDE if video else WEBP_SIDE,) * 2)
    data = io.BytesIO()
    image.save(data, "webp", lossless=exactly or max(image.size) <= 128, quality=90, method=2)
    return _data_uri("image/webp", data.getvalue())
