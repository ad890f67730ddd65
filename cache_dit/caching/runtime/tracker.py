"""Sort a denoising loop's calls into steps, and into branches within each step."""

from typing import Generic, TypeVar

import torch

from cache_dit.caching.runtime import conditions
from cache_dit.caching.runtime.conditions import Snapshot
from cache_dit.hooks import Call

_Call = TypeVar("_Call")
Time = float | list[Snapshot]  # a number on the host, or values that are read only if they are not the last ones


class Tracker(Generic[_Call]):
    """A call's branch is its position in its step.

    A step ends where the time moves, for whoever calls `follow`. One who knows better, as from a scheduler's `step`,
    calls `next_step` instead.
    """

    def __init__(self) -> None:
        self.step = 0
        self.calls: list[_Call] = []  # within the current step
        self.calls_before = 0  # how many the step before had
        self.time: Time | None = None
        self.direction = 0  # of the time's latest move

    def move_to(self, time: Time | None) -> int:
        """1 or -1 if `time` is above or below the last one, and 0 if they tie or either is None. Values only differ."""
        last = self.time
        if isinstance(time, list) and isinstance(last, list):
            return int(len(time) != len(last) or not all(map(Snapshot.equal, time, last)))
        if isinstance(time, list | None) or isinstance(last, list | None):
            return 0
        return (time > last) - (time < last)

    def see(self, time: Time | None) -> int:
        """Record the time of a call. Returns how it has moved."""
        move = self.move_to(time)
        self.time, self.direction = self.time if time is None else time, move or self.direction
        return move

    def follow(self, time: Time | None, call: _Call) -> int:
        """Count a call at this time, in the next step if the time has moved. Returns its position."""
        if self.see(time):
            self.next_step()
        self.calls.append(call)
        return len(self.calls) - 1

    def next_step(self) -> None:
        self.step, self.calls, self.calls_before = self.step + 1, [], len(self.calls)


def time_of(call: Call, with_latents: bool = False) -> list[Snapshot]:
    """What tells a model call's step: its timestep, and its latents if asked for or if it has none."""
    found = conditions.snapshots([call.arguments[name] for name in conditions.time_names(call.target, call.arguments)])
    times = [snapshot for snapshot in found.values() if isinstance(snapshot.value, torch.Tensor | int | float | bytes)]
    if with_latents or not times:
        times += conditions.snapshots(list(call.arguments.values())[:1]).values()
    return times
