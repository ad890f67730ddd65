"""Follow a bare model's steps and branches from its own calls, with no scheduler to ask."""

from dataclasses import dataclass, replace

import numpy as np

from cache_dit import trees
from cache_dit.caching.bare.fingerprint import RELATED, TIE, Fingerprint, is_sharded_by_caller
from cache_dit.caching.bare.run import BARE, BareRun
from cache_dit.caching.bare.warmup import WarmupCall
from cache_dit.caching.runtime.conditions import is_cfg_branch
from cache_dit.caching.runtime.run import MAX_CALLS, PATIENCE, Policy
from cache_dit.hooks import Call
from cache_dit.logger import Notes

_STANDS_STILL = (
    "Nothing is skipped while the model is called again and again at one timestep. If these calls are steps, give the"
    " model their timesteps."
)
_MOVING = "the model keeps getting latents that continue no earlier call's, as when windows move; pass scheduler="


@dataclass(frozen=True)
class _Track:
    """A branch's last call, and how far its latents moved in its last step."""

    call: Fingerprint
    stride: float = 0.0


class ModelRun(BareRun):
    """One generation. A step is a timestep, and a call belongs to the branch whose latents it continues.

    So branches may be CFG passes, frame windows or tiles, in any order. Calls are counted instead where there is no
    timestep, and for a cache that `counts_calls`: while the timestep has never moved, or if told `calls_per_step`.
    """

    expects_guidance = False  # a cache may know that this model is usually called twice a step
    usual_calls = MAX_CALLS

    def __init__(self, policy: Policy, notes: Notes, steps: int | None, calls_per_step: int | None) -> None:
        self.steps, self.calls_per_step = steps, calls_per_step
        self.repeats = 0  # how often the solver has come back to this timestep, as Heun's does once
        self.most_repeats = 0
        self._told = calls_per_step is not None
        self._position = -1
        self._tracks: dict[int, _Track] = {}
        self._called: list[int] = []  # positions, since the step or its latest repeat began
        self._strays: set[int] = set()  # steps at which unknown latents came up
        self._first: trees.Arguments = {}
        self._warmup = WarmupCall()
        super().__init__(policy, notes)

    def ends_before(self, call: Call, now: Fingerprint) -> bool:
        counted_out = self.cache.counts_calls and self.step + 1 == self.steps and self.move_to(now.time)
        return bool(counted_out) or self.reverses(now) or (self.jumps(now) and not self._is_next(now))

    def _is_next(self, now: Fingerprint) -> bool:
        """Whether all is as in the last step but for the latents, in a loop that has not been renewing their noise."""
        if len(self._strides) < 2 or np.max(self._strides) > RELATED / 2:
            return False
        alike = (now.latents[0] == call.latents[0] and not now.conditioning_distance(call) for call in self.latest)
        return self.pace / 2 < self.pace_to(now) < 2 * self.pace and any(alike)

    def answer(self, call: Call, now: Fingerprint) -> object:
        still = not self.direction and not self.move_to(now.time)
        by_count = self.cache.counts_calls and (still or self._told or is_sharded_by_caller(call))
        counts = now.time is None or by_count
        if now.mixed_times and not self.cache.counts_calls:
            self.fall_back(
                "mixed_timesteps",
                "the model's tokens are at several timesteps, so it has no one step; a DBCacheConfig needs none",
            )
        if self.move_to(now.time):
            self._begin_time(now)
        self.fixed_prompt = not counts
        if counts:
            self._count(call, now)
        else:
            self._follow(now)
        if by_count and still and now.time is not None and not is_sharded_by_caller(call):
            self._warmup.observe(call, now, self.latest, mid_step=self._told and self._position > 0)
        else:
            self._warmup = WarmupCall()
        self._tracks[self._position] = replace(self._tracks.get(self._position, _Track(now)), call=now)
        self._called.append(self._position)
        output = super().answer(call, now)
        last = self.step + 1 == self.steps and self.repeats == self.most_repeats
        if self.steps == 1 or (last and counts and len(self._called) == self.calls_per_step and not self._strays):
            self.finished = True
        elif last and not counts and len(self._called) == len(self._tracks):
            self.clear_history()  # the memory is free for the VAE; the run stays, in case the loop goes on
            self.calls, self.branches = [], {}
        return output

    def _begin_time(self, now: Fingerprint) -> None:
        replaced = ~np.any([now.related(call) for call in self.latest], axis=0)
        if replaced.all() and not self._is_next(now):  # another window than those of the warm-up
            return
        if self.step == 1 and np.any(self.edited) and replaced.any():  # at every step so far
            self.fall_back("unfollowed_loop", _MOVING)
        self.samples = self.latest[0].samples
        self.find_edits(now, replaced)

    def position_of(self, model: str) -> int:
        return self._position

    def _count(self, call: Call, now: Fingerprint) -> None:
        if self.calls_per_step is None:
            if not self._called:
                self._first = call.arguments
            elif not is_cfg_branch(call, self._first, self.expects_guidance and len(self._called) == 1):
                self.calls_per_step, self._first = len(self._called), {}
        if len(self._called) == self.calls_per_step:
            self.next_step()
        self._position = len(self._called)
        track = self._tracks.get(self._position)
        if track and now.time is not None and not self._told and not self._continues(now, track):  # another window
            self.clear_history()
            self._strays.add(self.step)
            if len(self._strays) == MAX_CALLS:
                self.warn_once("repeated_timestep", _STANDS_STILL)

    def _follow(self, now: Fingerprint) -> None:
        self._first = {}
        if self.move_to(now.time):
            self.next_step()
        elif again := self._called_again(now):
            distance = now.distance(again.call)
            if distance < again.stride / 2:  # a corrector moves the latents far less than a step does
                self.repeats, self._called, self.calls = self.repeats + 1, [], []
                self.most_repeats = max(self.most_repeats, self.repeats)
            elif distance < TIE:
                self.next_step()
        if self.step == self.steps:
            self.warn_once(
                "wrong_step_count",
                f"The loop has more timesteps than num_inference_steps={self.steps}, so the skipped steps are not"
                " placed well. Count every timestep at which the solver calls the model, or pass scheduler=.",
            )
        position = self._nearest(now, self._tracks.keys() - self._called)
        if position is None:
            self._position = self._new_position(now)
            return
        self._position = position
        if not self.repeats:
            self._tracks[position] = _Track(now, now.distance(self._tracks[position].call))

    def _nearest(self, now: Fingerprint, positions: set[int]) -> int | None:
        calls = {p: self._tracks[p].call for p in sorted(positions) if self._continues(now, self._tracks[p])}
        return min(calls, key=lambda p: (now.distance(calls[p]), now.conditioning_distance(calls[p])), default=None)

    def _continues(self, now: Fingerprint, track: _Track) -> bool:
        return now.continues(track.call, self.edited if track.call.time != now.time else False)

    def _called_again(self, now: Fingerprint) -> _Track | None:
        """The branch that this call repeats at the same timestep, with the same conditioning but moved latents."""
        alike = {p for p, track in self._tracks.items() if not now.conditioning_distance(track.call)}
        position = self._nearest(now, alike.difference(self._called))
        position = self._nearest(now, alike) if position is None else None
        return self._tracks[position] if position is not None and now.distance(self._tracks[position].call) else None

    def _new_position(self, now: Fingerprint) -> int:
        calls = [track.call for track in self._tracks.values()]
        if self.step and not any(map(now.continues, calls)):
            self._strays.add(self.step)
            if len(self._strays) == PATIENCE:
                self.fall_back("unfollowed_loop", _MOVING)
        copies = sum(map(now.repeats, calls))
        if not self.step and (copies >= PATIENCE or len(calls) == MAX_CALLS):
            self.warn_once("repeated_timestep", _STANDS_STILL)
        position = min(set(range(len(calls) + 1)) - self._tracks.keys())
        if position == MAX_CALLS and (self.exact or not self.step):  # they may have been requests of one step each
            position = self._called.pop(0) if self._called else 0
            self._forget(position)
        return position

    def _forget(self, position: int) -> None:
        del self._tracks[position]
        branch = self.branches.pop((BARE, position), None)
        self.calls = [other for other in self.calls if other is not branch]

    def next_step(self) -> None:
        for position in self._tracks.keys() - self._called:
            self._forget(position)
        self.repeats, self._called = 0, []
        super().next_step()

    def calls_to_repeat(self, call: Call, now: Fingerprint) -> list[tuple[Fingerprint, Call]]:
        """If the count has proved wrong, the calls with which a new run must begin."""
        return self._warmup.first_step(call) if self.step and self.move_to(now.time) else []

    def restart(self) -> None:
        super().restart()
        self._first, self._warmup = {}, WarmupCall()
