"""What the model leaves fixed stays fixed, as the kept area does where a mask is applied inside the denoiser."""

import numpy as np
import torch

from cache_dit.caching.forecast import weighted_sum
from cache_dit.caching.steps.forecaster import sample_size, split_variance
from cache_dit.caching.steps.solver import Solver

ROUNDING = 1e-6  # float32's, over the few operations between an output and its predicted image
SURVIVAL = 7 / 8  # a mask keeps this share of its elements from one computed step to the next; ties in bf16 do not
EVIDENCE = 16  # elements that must survive so, summed over steps in a row


class FixedElements:
    """Finds the elements whose predicted image has been the same at every computed step, and keeps it so.

    Each sample decides for itself. Most loops have no such element after two steps, and then this costs nothing more.
    """

    def __init__(self, solver: Solver) -> None:
        self._factors = solver.image or (np.ones(solver.steps), np.zeros(solver.steps))  # or else the output itself
        self._watching, self._stochastic = bool(self._factors[0].all()), solver.stochastic
        self._image: torch.Tensor | None = None  # [samples, size], at the last computed step
        self._still: torch.Tensor | None = None  # likewise: whether the element has never moved
        self._sure: torch.Tensor | None = None  # [samples, 1]: whether that is more than chance, once it is for any
        self._rounding: torch.Tensor | float = 0.0
        self._counts, self._evidence = np.full(1, np.inf), np.zeros(1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self._image, self._still) if tensor is not None)

    def observe(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> None:
        """Take in a computed step. This waits for the device."""
        if not self._watching or (prediction := split_variance(output, sample)[0].detach()).shape != sample.shape:
            return
        on_output, on_sample = (float(factors[step]) for factors in self._factors)
        term = weighted_sum([on_output], [prediction]).reshape(-1, sample_size(prediction))
        image = weighted_sum([1, on_sample], [term, sample.detach().reshape(len(term), -1)])
        # Only under fresh noise does a forecast move such elements by more than a narrow dtype does.
        precision = max(ROUNDING, self._stochastic * torch.finfo(output.dtype).eps / 2)
        rounding = precision * torch.maximum(term.abs_(), image.abs()).amax(1, keepdim=True)
        if self._image is not None:
            still = (self._image - image).abs_() <= self._rounding + rounding
            self._still = still if self._still is None else still & self._still
            self._weigh(self._still)
        self._image, self._rounding = image.to(torch.promote_types(output.dtype, sample.dtype)), rounding
        if not self._watching:
            self._image = self._still = self._sure = None

    def _weigh(self, still: torch.Tensor) -> None:
        counts = still.sum(1).cpu().numpy()
        credible = (counts >= SURVIVAL * self._counts) | (self._evidence >= EVIDENCE)
        self._counts, self._evidence = counts, np.where(credible, self._evidence + counts, 0)
        self._watching = bool(counts.any())
        if (sure := self._evidence >= EVIDENCE).any():
            self._sure = torch.as_tensor(sure[:, None], device=still.device)

    def restore(self, step: int, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        """Edit a forecast, in place, so that it predicts the fixed elements as they were."""
        if self._sure is None or self._still is None or self._image is None:
            return output
        on_output, on_sample = (float(factors[step]) for factors in self._factors)
        prediction = split_variance(output, sample)[0]
        terms = [self._image, sample.reshape(len(self._image), -1)]
        kept = weighted_sum([1 / on_output, -on_sample / on_output], terms).to(output.dtype).view(prediction.shape)
        prediction.copy_(torch.where((self._still & self._sure).view(prediction.shape), kept, prediction))
        return output
