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


class Continuity:
    """Whether each of the model's inputs continues the last, so that its outputs can be forecast call by call.

    They do not if the solver adds fresh noise, or if the loop rotates, flips or shifts the latents for the model.
    The guided output can be forecast all the same: the solver is known, and the loop moves that output back.
    """

    def __init__(self, stochastic: bool, device: torch.device) -> None:
        self._computed: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=2)  # what a call's forecast reads
        self._broken = torch.full((), stochastic, device=device)

    def record(self, model_input: torch.Tensor, sample: torch.Tensor) -> None:
        self._computed.append((thinned(model_input), thinned(sample)))

    def broken(self, model_input: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Whether an input has failed to continue the last, now or before. The answer stays on the device."""
        now = thinned(model_input), thinned(sample)
        for before in self._computed:
            if [part.shape for part in before] == [part.shape for part in now]:
                ours, theirs = (1 - torch.cosine_similarity(a, b, 0) for a, b in zip(now, before, strict=True))
                self._broken = self._broken | (ours.to(theirs.device) > _FURTHER * theirs + _MARGIN)
        return self._broken
