"""What to forecast when the guidance changes: the guided output, or each of the calls that it is made of."""

from collections import deque
from numbers import Real

import torch

from cache_dit.caching.forecast import thinned
from cache_dit.models import conventions
from cache_dit.models.protocols import Pipeline

_FURTHER, _MARGIN = 2.0, 0.02  # an input was moved if it has turned so many times further than the latent, plus this


def guidance_scales(pipe: Pipeline, step: int) -> list[object]:
    """How a pipeline, or a modular one's guider, says that it combines a step's calls."""
    guider = getattr(pipe, "guider", None)
    settings = [*vars(pipe).items(), *getattr(guider, "__dict__", {}).items()]
    scales = [value for name, value in settings if isinstance(value, Real) and conventions.matches("scale", name)]
    return [*scales, step < getattr(guider, "zero_init_steps", 0)]


class Alignment:
    """Whether the model sees the scheduler's latent in one arrangement throughout. If the loop rotates, flips or shifts
    it from step to step, the model's outputs cannot be forecast, but the guided output, which is moved back, can.
    """

    def __init__(self) -> None:
        self._computed: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=2)  # what a call's forecast reads
        self._moved = torch.tensor(False, device="cpu")

    def record(self, model_input: torch.Tensor, sample: torch.Tensor) -> None:
        self._computed.append((thinned(model_input), thinned(sample)))

    def moved(self, model_input: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Whether the arrangement has been seen to change, now or before. The answer stays on the device."""
        now = thinned(model_input), thinned(sample)
        for before in self._computed:
            if [part.shape for part in before] == [part.shape for part in now]:
                ours, theirs = (1 - torch.cosine_similarity(a, b, 0) for a, b in zip(now, before, strict=True))
                self._moved = self._moved | (ours.to(theirs.device) > _FURTHER * theirs + _MARGIN)
        return self._moved
