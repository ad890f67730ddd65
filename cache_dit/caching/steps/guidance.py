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
    scales = [value for name, value in settings if conventions.matches("scale", name) and isinstance(value, Real)]
    return [*scales, step < getattr(guider, "zero_init_steps", 0)]


class Guidance:
    """Once the guidance has changed, the guided output's history is stale, and the calls' own forecasts have to do.

    Those hold only while each of the model's inputs continues the last. It does not if the solver adds fresh noise,
    or if the loop rotates, flips or shifts the latents for the model. The guided output is then all that can be
    forecast, and its history is kept while the scale only drifts.
    """

    def __init__(self, stochastic: bool, device: torch.device) -> None:
        self._stale = self._jumped = False  # since the last computed step
        self._seen: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=2)  # what a call's forecast rests on
        self._broken = torch.full((), stochastic, device=device)  # it stays there, so that a skipped step need not wait

    def see(self, changed: bool, jumped: bool, model_input: torch.Tensor, sample: torch.Tensor) -> None:
        """Take in any step. The guidance has `jumped` if it has done more than go on drifting."""
        self._stale, self._jumped = self._stale or changed, self._jumped or jumped
        if not self._stale:
            return
        now = thinned(model_input), thinned(sample)
        for before in self._seen:
            pairs = list(zip(now, before, strict=True))
            if all(a.shape == b.shape for a, b in pairs):
                ours, theirs = (1 - torch.cosine_similarity(a.float(), b.float(), 0) for a, b in pairs)
                self._broken = self._broken | (ours.to(theirs.device) > _FURTHER * theirs + _MARGIN)

    def choose(self, guided: torch.Tensor, combined: torch.Tensor) -> torch.Tensor:
        """For a skipped step: the guided output's forecast, or what the loop has made of the calls' own."""
        return torch.where(self._broken.to(guided.device), guided, combined) if self._stale else guided

    def keeps_history(self, model_input: torch.Tensor, sample: torch.Tensor) -> bool:
        """For a computed step: whether the guided output's history still holds."""
        keeps = not self._stale or (not self._jumped and bool(self._broken))
        self._stale = self._jumped = False
        seen = thinned(sample)
        self._seen.append((seen if model_input is sample else thinned(model_input), seen))
        return keeps
