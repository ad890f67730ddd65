"""An ODE or SDE solver as plain numbers, in flow-matching terms.

A latent is `signal * image + noise * epsilon`. Divided by `signal + noise`, it is a flow-matching latent with
`sigma = noise / (signal + noise)`, whatever the scheduler.
"""

import functools
from dataclasses import dataclass

import numpy as np

Array = np.ndarray

LARGEST_SIDE = 512


@dataclass(frozen=True, eq=False)
class Solver:
    """One denoising loop. What we forecast at step i is the *value*, `c_out[i] * output + c_skip[i] * sample`.

    That is the flow velocity, or the predicted image where each step adds fresh noise, which no velocity foresees.
    """

    sigmas: Array  # [steps + 1]
    c_out: Array  # [steps]
    c_skip: Array  # [steps]
    response: Array  # [steps + 1, steps]: the latent before step i, per unit of step j's value; zero if unknown
    stochastic: bool = False
    clips: bool = False  # it clamps the predicted image, which `response` leaves out
    image: tuple[Array, Array] | None = None  # [steps] each: the predicted image's factors on the output and the sample
    start: int = 0  # how many of the scheduler's timesteps the loop leaves out at the head, as img2img does

    def __deepcopy__(self, memo: object) -> "Solver":
        return self  # it never changes, and is the key of what has been worked out from it

    @property
    def steps(self) -> int:
        return len(self.c_out)

    def checked(self) -> "Solver":
        if not (self.c_out.all() and all(np.isfinite(part).all() for part in (self.c_out, self.c_skip, self.response))):
            raise ValueError("one of its steps has no signal or no noise")
        return self


@functools.lru_cache(maxsize=8)
def unknown(steps: int) -> Solver:
    """Forecast the raw output, as if sigma fell evenly, and repay nothing."""
    return Solver(np.linspace(1, 0, steps + 1), np.ones(steps), np.zeros(steps), np.zeros((steps + 1, steps)))


def log_snr(sigmas: Array, early: float, late: float) -> Array:
    """The log of signal over noise, in which a model's output changes at a steady rate. Margins keep it finite."""
    return np.log((1 - sigmas + early) / (sigmas + late))


def side(size: int) -> float:
    """The side of a square latent of `size` numbers. Its coarsest content stands that much higher above the noise.

    Schedules searched on large video models are like those of FLUX.1 at 1024 x 1024, so the effect stops there.
    """
    return float(np.clip(size**0.5, 32, LARGEST_SIDE))
