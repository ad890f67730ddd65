"""Undo a block cache's count of the calls at the first timestep, where that count proves wrong.

Those calls may be steps, or else frame windows, or an earlier request of one step. It shows only when the timestep
moves. So we keep the calls that would then turn out to be the first step, for a new run to begin with.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cache_dit import trees
from cache_dit.caching.bare.fingerprint import TIE, Fingerprint
from cache_dit.caching.runtime.run import MAX_CALLS
from cache_dit.hooks import Call


class WarmupCall:
    def __init__(self) -> None:
        self._kept: list[tuple[Fingerprint, Any, Any]] = []  # with copies of the call's args and kwargs

    def observe(self, call: Call, now: Fingerprint, earlier: Sequence[Fingerprint], mid_step: bool) -> None:
        """A call begins a request if it repeats an earlier one, or has quite other latents.

        So may a step's second CFG pass, which is `mid_step`. It does not replace a beginning that has been found.
        """
        earlier = [seen for seen, *_ in self._kept] or earlier
        begins = any(map(now.repeats, earlier)) or min(map(now.distance, earlier), default=0) >= TIE
        begins = begins and not (mid_step and self._kept)
        if begins or self._kept:
            args, kwargs = trees.map_tensors(lambda _, tensor: tensor.clone(), (call.args, call.kwargs))
            self._kept = [*([] if begins else self._kept[1 - MAX_CALLS :]), (now, args, kwargs)]

    def first_step(self, call: Call) -> list[tuple[Fingerprint, Call]]:
        """The kept calls, to be made as `call` is. There are none if the count has been right."""
        return [(seen, replace(call, args=args, kwargs=kwargs)) for seen, args, kwargs in self._kept]
