"""Results as pictures that a page can hold."""

import base64
import io
from dataclasses import dataclass

import torch
from PIL import Image, ImageOps

MOST_BYTES = 200 * 2**20  # in one page; later results keep only their figures
VIDEO_SIDE = 640
WEBP_SIDE = 16383  # the format's limit, which a batch side by side can pass
FULL_SCALE = 0.1  # the difference that shows at full brightness, the same in every picture
COLOURS = ("#000004", "#d8456c", "#fcfdbf")  # no difference, half scale, full scale


@dataclass
class Pictures:
    """Each frame is a data URI. A batch stands side by side in one frame."""

    frames: list[str]
    differences: list[str]
    width: int
    height: int

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.frames + self.differences))


def to_image(frame: torch.Tensor) -> Image.Image:
    """From [C, H, W] in [0, 1]."""
    return Image.fromarray((frame.clamp(0, 1) * 255).round().byte().movedim(0, -1).squeeze(-1).numpy())


def data_uri(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def encode(pixels: torch.Tensor, exact: torch.Tensor | None) -> Pictures:
    """From [batch, frames, C, H, W]. The difference is taken in floating point, before anything is compressed."""
    batch, length, _, height, width = pixels.shape
    video = length > 1
    frames, differences = [], []
    for i in range(length):
        frame = torch.cat(list(pixels[:, i]), -1)
        frames.append(_webp(to_image(frame), video, exactly=not video))
        if exact is not None:
            error = (frame - torch.cat(list(exact[:, i]), -1)).abs().amax(0, keepdim=True)
            none, half, full = COLOURS
            differences.append(_webp(ImageOps.colorize(to_image(error / FULL_SCALE), none, full, half), video))
    return Pictures(frames, differences, batch * width, height)


def _webp(image: Image.Image, video: bool, exactly: bool = False) -> str:
    image.thumbnail((VIDEO_SIDE if video else WEBP_SIDE,) * 2)
    data = io.BytesIO()
    image.save(data, "webp", lossless=exactly or max(image.size) <= 128, quality=90, method=2)
    return data_uri("image/webp", data.getvalue())
