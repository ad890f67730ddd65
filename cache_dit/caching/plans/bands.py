"""Split a latent by spatial frequency. Coarse content settles earlier than fine, so each has its own weights."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch

EDGES = (0.2, 0.5)  # between the bands, as a share of the highest frequency
BANDS = len(EDGES) + 1


def has_grid(latents: torch.Tensor) -> bool:
    """Whether the last two axes are height and width. Packed latents have tokens, and stay whole."""
    return latents.ndim >= 4


def split(latents: torch.Tensor) -> list[torch.Tensor]:
    """Orthogonal parts that add up to `latents`, coarsest first."""
    smooth = [*(_low_pass(latents.float(), edge) for edge in EDGES), latents.float()]
    return [smooth[0], *(finer - coarser for coarser, finer in itertools.pairwise(smooth))]


def joined(sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each band from its own source. Only their small differences are filtered, so rounding adds little."""
    total = sources[-1]
    for edge, coarser, finer in zip(EDGES, sources, sources[1:], strict=False):
        total = total + _low_pass(coarser - finer, edge)
    return total


def _low_pass(latents: torch.Tensor, edge: float) -> torch.Tensor:
    down, across, inside = _waves(*latents.shape[-2:], edge, latents.device)
    return (down.T @ (inside * (down @ latents @ across.T)) @ across).float()


@functools.lru_cache(maxsize=16)
def _waves(height: int, width: int, edge: float, device: torch.device) -> tuple[torch.Tensor, ...]:
    """The rows of each axis's orthonormal DCT up to `edge`, and which pairs of them lie within it."""
    frequencies = [np.arange(int(edge * size) + 1)[:, None] / size for size in (height, width)]
    waves = [np.cos(np.pi * f * (np.arange(size) + 0.5)) for f, size in zip(frequencies, (height, width), strict=True)]
    waves = [wave / np.linalg.norm(wave, axis=1, keepdims=True) for wave in waves]
    inside = np.hypot(frequencies[0], frequencies[1].T) <= edge
    return tuple(torch.from_numpy(table).float().to(device) for table in (*waves, inside))
