"""The one test of whether two results differ by rounding only, as those of other kernels or other shards do."""

import torch
from torch import Tensor

# Relative errors. Anything narrower than 16 bits is a quantiser's, which takes its scale from the tokens that it sees.
_TOLERANCES = {torch.float64: 2e-4, torch.float32: 2e-4, torch.float16: 1 / 64, torch.bfloat16: 1 / 16}
_TF32, _QUANTISED = 4e-3, 1 / 8


def tolerance(x: Tensor, *computed_in: torch.dtype) -> float:
    """The relative error that rounding may have left in `x`: that of its dtype, of autocast's, or of any given."""
    dtypes, device = [*computed_in], x.device.type
    if x.is_floating_point():
        dtypes.append(x.dtype)
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    floor = _TOLERANCES[torch.float32] if device == "cpu" else _TF32
    return max([floor, *(_TOLERANCES.get(dtype, _QUANTISED) for dtype in dtypes)])


def allclose(x: Tensor, expected: Tensor, *computed_in: torch.dtype, dim: int | None = None, margin: float = 1) -> bool:
    """Whether `x` has the shape of `expected`, and lies within `margin` tolerances of it. NaN is close to nothing.

    With `dim`, each vector along it is compared by itself, so that one wrong token among thousands counts.
    """
    if x.shape != expected.shape:
        return False
    wide = torch.promote_types(expected.dtype, torch.float32)
    error, size = (torch.linalg.vector_norm(y.to(wide), dim=dim) for y in (x.to(wide) - expected.to(wide), expected))
    return bool((error <= margin * tolerance(expected, *computed_in) * (size + size.mean()) / 2).all())
