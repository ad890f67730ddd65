"""The two halves of the ranks, which compute different guidance branches at the same time and exchange the outputs.

A pipeline makes its two calls one after the other. The first half computes the first call. The second half answers
that call with a `PendingOutput`, and so reaches the second call at once. Nothing is guessed about its arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.cfg.pending import PendingOutput, PendingTensor
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.group import RankGroup

_AHEAD, _WAITED = 1, 2  # flags from the second half: it has computed the second call; it had to wait for the first


class WeightSource(Protocol):
    """What gathers sharded weights. While the halves are `apart`, each must also serve the other's gathers."""

    apart: bool

    def rejoin(self) -> None: ...


class CFGGroup:
    """Consecutive ranks form a half, so on two nodes only the outputs cross between them."""

    def __init__(self, group: RankGroup, ulysses_size: int, gatherer: WeightSource) -> None:
        self.group, self.gatherer = group, gatherer
        self.index = group.rank // (group.size // 2)
        if group.state.half is None:
            halves = slice(group.size // 2), slice(group.size // 2, None)
            group.state.half = [group.subgroup(half) for half in halves][self.index]
        self.half = RankGroup(group.state.half, ulysses_size)
        self.waited = False  # whether the first call's output was needed before the second call
        self._pending: tuple[PendingOutput, object, torch.device] | None = None
        self._ahead = False  # on the first half: the second half holds the next call's output

    def run_on(
        self, owner: int, compute: Callable[[], object], template: object, what: str, inputs: list[Tensor], defer: bool
    ) -> object:
        """Have half `owner` compute an output that is shaped like `template`, and give it to every rank.

        Unless `is_ahead`, the ranks have just met. With `defer`, a call for the second half is expected next.
        """
        device = inputs[0].device
        if not self.is_ahead(owner, inputs):
            self.gatherer.apart = True
        if self.index and not owner and defer:
            pending = PendingOutput(template, device, lambda: self.finish(_WAITED))
            self._pending = pending, template, device
            return pending.output
        output = compute() if owner == self.index else None
        if owner == self.index and _shapes(output) != _shapes(template):
            raise ValueError(
                f"the model's output changed from {_shapes(template)} to {_shapes(output)} for the same latents, so "
                "its guidance branches cannot run in parallel; pass cfg_size=1"
            )
        self.finish(_AHEAD)
        self._meet(*((what, inputs) if owner else ("the first branch", [])))
        return self._transfer(owner, output, template, device)

    def is_ahead(self, owner: int, inputs: list[Tensor]) -> bool:
        """Whether the second half makes this call while the first is still busy, so the ranks cannot meet first."""
        return self._ahead or bool(self._pending and owner and not any(isinstance(x, PendingTensor) for x in inputs))

    def settle(self) -> None:
        """Receive any pending output, before a call that is not the second branch of a step."""
        self.finish()
        self.waited = False

    def finish(self, flags: int = 0) -> None:
        """Receive the first half's output, if it is still pending."""
        if self._pending:
            with self.scope():
                pending, template, device = self._pending
                self._meet("the first branch", [], flags)
                self._pending = None
                pending.fill(self._transfer(0, None, template, device))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """An error in here ends the call on both halves, and leaves nothing pending."""
        with self.group.exclusive(), sync.report_errors(self.group):
            try:
                yield
            except BaseException:
                if self._pending:
                    self._pending[0].release()
                self._pending, self._ahead = None, False
                self._rejoin()
                raise

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Inside, each half works by itself, and one that fails still serves the other's gathers of sharded weights."""
        self.gatherer.apart = True
        try:
            yield
        finally:
            self._rejoin()

    def exchange(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first half's `x` and the second's."""
        x = x.contiguous()
        theirs = self._send_receive(x, x.numel()).view(x.shape)
        return (theirs, x) if self.index else (x, theirs)

    def _meet(self, what: str, inputs: list[Tensor], flags: int = 0) -> None:
        self._rejoin()
        flags = sync.assert_in_sync(self.group, what, inputs, flags=flags)
        self._ahead = bool(flags & _AHEAD) and not self.index
        self.waited = self.waited or bool(flags & _WAITED)

    def _rejoin(self) -> None:
        with sync.between_collectives(self.group):
            self.gatherer.rejoin()

    def _transfer(self, owner: int, output: object, template: object, device: torch.device) -> object:
        def receive(_: trees.Path, like: Tensor) -> Tensor:
            return self._send_receive(like.new_empty(0, device=device), like.numel()).view(like.shape)

        if owner != self.index:
            return trees.map_tensors(receive, template)
        output = trees.map_tensors(lambda _, x: x.contiguous(), output)  # as received, so that sums round alike
        for x in trees.tensors(output).values():
            self._send_receive(x, 0)
        return output

    def _send_receive(self, x: Tensor, received: int) -> Tensor:
        """Send `x` to this rank's counterpart in the other half, and receive so many numbers from it."""
        partner = (self.group.rank + self.half.size) % self.group.size
        with sync.between_collectives(self.group):
            return self.group.all_to_all(x.flatten(), range(partner, partner + 1), [x.numel()], [received])


def _shapes(output: object) -> list[tuple[torch.dtype, list[int]]]:
    return [(x.dtype, list(x.shape)) for x in trees.tensors(output).values()]
