"""Where a loop is in its scheduler's `timesteps`."""

from typing import Any

import torch

Timestep = torch.Tensor | float | None


class Timesteps:
    """A scheduler's timesteps, on the host. The loop's `first` one shows its `start`: img2img leaves out the head."""

    def __init__(self, scheduler: object, first: Timestep) -> None:
        given: Any = getattr(scheduler, "timesteps", ())
        given = given if torch.is_tensor(given) else torch.as_tensor(given, device="cpu")
        self.values: list[float] = (given.flatten(1).amax(1) if given.ndim > 1 else given).tolist()
        self.start, self.unsure = 0, False  # whether it may have been the second of two equal ones, as PNDM has
        for name in ("step_index", "begin_index"):
            if (index := getattr(scheduler, name, None)) is not None:
                self.start = int(index)
                return
        self.start = self.step_at(first, 0)
        if first is not None and self.left > 1 and self.values[self.start] == self.values[self.start + 1]:
            # diffusers' counting schedulers take the second. With others, only the element's address can tell.
            same = [torch.is_tensor(first) and first.data_ptr() == each.data_ptr() for each in given[self.start :][:2]]
            second = hasattr(scheduler, "step_index") or same[1]
            self.start, self.unsure = self.start + second, not (second or same[0])

    @property
    def left(self) -> int:
        """How many there are from the `start` on."""
        return len(self.values) - self.start

    def step_at(self, timestep: Timestep, expected: int) -> int:
        """The step with the nearest timestep, and of equal ones the nearest to what is `expected`."""
        time, place = level(timestep), self.start + expected
        if timestep is None or not self.values or self.values[place : place + 1] == [time]:
            return expected
        return min(range(len(self.values)), key=lambda i: (abs(self.values[i] - time), abs(i - place))) - self.start

    def step_below(self, time: float) -> int:
        """The first step whose timestep is below `time`."""
        return sum(value >= time for value in self.values[self.start :])


def level(timestep: Timestep) -> float:
    """A timestep as one number. This waits for its device."""
    return 0.0 if timestep is None else float(torch.as_tensor(timestep).max().item())
