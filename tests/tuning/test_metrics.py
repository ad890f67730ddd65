import pytest
import torch
from scipy.ndimage import gaussian_filter

from cache_dit.tuning import metrics


def pair(*shape):
    a, noise = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    return a, (a + noise / 3).clamp(0, 1)


@pytest.mark.parametrize(("offset", "psnr"), [(0.1, 20), (0.001, 60), (0, metrics.IDENTICAL)])
def test_psnr_sees_what_8_bits_would_round_away(offset, psnr):
    a = torch.full((2, 3, 3, 8, 8), 100 / 255)
    assert metrics.psnr(a, a + offset) == pytest.approx(psnr, abs=0.01)


def test_one_bad_frame_is_not_averaged_away():
    a = torch.zeros(1, 10, 3, 8, 8)
    assert metrics.psnr(a, a.index_fill(1, torch.tensor(0), 1)) == pytest.approx(10)


def test_ssim_is_the_papers():
    a, b = pair(2, 3, 24, 30)
    x, y = a.double().numpy(), b.double().numpy()

    def mean(z):
        return gaussian_filter(z, (0, 0, 1.5, 1.5), truncate=3.5)[..., 5:-5, 5:-5]

    mx, my = mean(x), mean(y)
    vx, vy, vxy = mean(x * x) - mx**2, mean(y * y) - my**2, mean(x * y) - mx * my
    expected = (2 * mx * my + 1e-4) * (2 * vxy + 9e-4) / ((mx**2 + my**2 + 1e-4) * (vx + vy + 9e-4))
    assert metrics.ssim(a, b) == pytest.approx(expected.mean(), abs=1e-9)


def test_ssim_of_a_picture_smaller_than_its_window():
    a, b = pair(3, 4, 6)
    assert 0 < metrics.ssim(a, b) < metrics.ssim(a, a) == pytest.approx(1)


@pytest.mark.parametrize("metric", [metrics.psnr, metrics.ssim])
def test_shapes_must_agree(metric):
    with pytest.raises(ValueError, match="shapes"):
        metric(torch.zeros(2, 3, 8, 8), torch.zeros(1, 3, 8, 8))
