"""How close two results are. Both are floating-point tensors [..., C, H, W] in [0, 1], never rounded to 8 bits."""

import functools
from collections.abc import Callable

import torch

Metric = Callable[[torch.Tensor, torch.Tensor], float]

IDENTICAL = 100.0  # dB; JSON has no infinity


def chosen(lpips: bool) -> dict[str, Metric]:
    """Those of a comparison."""
    return {"psnr": psnr, "ssim": ssim} | ({"lpips": load_lpips()} if lpips else {})


def psnr(a: torch.Tensor, b: torch.Tensor) -> float:
    """In dB, from the mean squared error over everything given."""
    error = _mean_over_frames(lambda x, y: (x.double() - y.double()).square(), a, b)
    return (-10 * error.log10()).clamp(max=IDENTICAL).item()


def ssim(a: torch.Tensor, b: torch.Tensor) -> float:
    """Wang et al. 2004, with a Gaussian window of 11 pixels and sigma 1.5, averaged over channels and frames."""
    size = min(11, *a.shape[-2:])
    window = (-(torch.arange(size, dtype=torch.float64) - (size - 1) / 2).square() / (2 * 1.5**2)).softmax(0).tolist()

    def blur(x: torch.Tensor) -> torch.Tensor:
        for dim in (-1, -2):
            shifts = x.unfold(dim, size, 1).unbind(-1)
            x = functools.reduce(torch.add, (weight * shifted for weight, shifted in zip(window, shifts, strict=True)))
        return x

    def similarity(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x, y = x.double(), y.double()
        mean_x, mean_y = blur(x), blur(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        return luminance * (2 * (blur(x * y) - product) + 0.03**2) / (blur(x * x + y * y) - squares + 0.03**2)

    return _mean_over_frames(similarity, a, b).item()


def load_lpips() -> Metric:
    """LPIPS (Zhang et al. 2018) with AlexNet, averaged over frames. It runs on the CPU, outside the peak memory."""
    try:
        import lpips
    except ImportError as error:
        raise ImportError("LPIPS is not installed; in the project's folder, run: pip install '.[lpips]'") from error

    network = lpips.LPIPS(net="alex", verbose=False).requires_grad_(False)
    return lambda a, b: _mean_over_frames(lambda x, y: network(x[None], y[None], normalize=True), a, b).item()


def _mean_over_frames(score: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """One frame at a time, since a whole video in float64 takes gigabytes."""
    if a.shape != b.shape:
        raise ValueError(f"cannot compare shapes {tuple(a.shape)} and {tuple(b.shape)}")
    frames = zip(a.reshape(-1, *a.shape[-3:]), b.reshape(-1, *b.shape[-3:]), strict=True)
    return torch.stack([score(x, y).mean() for x, y in frames]).mean()
