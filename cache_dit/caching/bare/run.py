"""What a bare model's calls show of its loop: where a generation ends, and which samples the loop has edited."""

import math
from collections import deque

import numpy as np
import torch

from cache_dit.caching.bare.fingerprint import Fingerprint
from cache_dit.caching.runtime.cohorts import BatchRun
from cache_dit.caching.runtime.pipeline_run import LATENT_EDIT
from cache_dit.caching.runtime.run import MAX_CALLS, Policy
from cache_dit.hooks import Call
from cache_dit.logger import Notes

BARE = "transformer"  # a bare model's name in runs and statistics
_LEAP = 3  # at an even pace, a solver moves a sample less than so many times as far as in the last two steps
_RECORD = 1.5  # or as in any step before


class BareRun(BatchRun):
    """Within a generation, time runs one way, and each step's latents continue those of the step before."""

    time: float | None

    def __init__(self, policy: Policy, notes: Notes) -> None:
        self.finished = False
        self.latest: deque[Fingerprint] = deque(maxlen=4 * MAX_CALLS)  # the calls at the current time
        self.pace = 0.0  # how far the time went in its latest move
        self.edited: np.ndarray | bool = False  # the samples that the loop has edited before this step
        self._mixed = False  # whether a batch has held requests at different timesteps
        self._first_time: float | None = None
        self._strides: list[np.ndarray] = []  # how far each sample has moved in each step
        super().__init__(policy, notes)

    def ends_before(self, call: Call, now: Fingerprint) -> bool:
        """Whether this call begins another generation."""
        raise NotImplementedError

    def serves_on(self, now: Fingerprint) -> bool:
        """Whether requests at different timesteps still share the loop. Any may arrive or leave while one goes on."""
        if not self._mixed or now.mixed_samples:
            return self._mixed
        afresh = math.isclose(now.time or 0, self._first_time or 0, rel_tol=0.01)  # a picture resembles its own noise
        return not afresh and any(map(now.shares_a_sample, self.latest))

    def answer(self, call: Call, now: Fingerprint) -> object:
        """Place the call in its step and branch, and compute or skip it."""
        if now.mixed_samples and not self.cache.counts_calls:
            self._mixed = True
            self.fall_back(
                "mixed_timesteps",
                "the samples of a batch are at different timesteps; give each request's scheduler to"
                " cache_dit.wrap_scheduler instead",
            )
        if not self.latest:
            self._first_time = now.time
        self.pace = self.pace_to(now) or self.pace
        if self.see(now.time):
            self.latest.clear()
        self.latest.append(now)
        return self.call(BARE, call)

    def pace_to(self, now: Fingerprint) -> float:
        return 0.0 if now.time is None or self.time is None else abs(now.time - self.time)

    def reverses(self, now: Fingerprint) -> bool:
        move = self.move_to(now.time)
        if move > 0 and not self.direction and now.time and self.time:  # what came before may have had one step
            return now.time > 2 * self.time or any(not now.distance(call) for call in self.latest)
        return move * self.direction < 0

    def jumps(self, now: Fingerprint) -> bool:
        """Whether the time moves on, but the latents of all samples are new."""
        return bool(self.move_to(now.time)) and not any(now.related(call).any() for call in self.latest)

    def find_edits(self, now: Fingerprint, replaced: np.ndarray | bool = False) -> None:
        """At a step's first call: forget the samples that have leapt since the last step, or were `replaced`."""
        moves = [now.moves(call) for call in self.latest if call.latents[0] == now.latents[0]]
        if not moves:
            self.edited = False
            return
        move = np.min(moves, axis=0)
        if self._strides and self._strides[-1].shape != move.shape:
            self._strides, self.edited = [], False
        leaps = (move > LATENT_EDIT / math.sqrt(2)) & (len(self._strides) > 1)  # a move is relative to both norms
        if leaps.any():
            strides = np.array(self._strides) * max(1, self.pace_to(now) / (self.pace or math.inf))
            leaps &= (move > _LEAP * strides[-2:].max(0)) & (move > _RECORD * strides.max(0))
        edited = leaps | replaced
        # An edit is no stride of the solver's, unless it comes twice in a row.
        self._strides.append(np.where(edited > self.edited, self._strides[-1] if self._strides else 0, move))
        self.edited = edited
        if edited.any():
            self.clear_history("the loop edits its latents", torch.from_numpy(edited))
