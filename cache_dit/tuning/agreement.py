"""Ranks that share a generation must take the same decisions, so they agree on every figure, failure and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from cache_dit import parallel
from cache_dit.models import internals, pipelines
from cache_dit.models.protocols import Pipeline
from cache_dit.parallel.comm.group import find_group

_ERROR_BYTES = 512


class Agreement:
    """Among the ranks that run `pipe` together. Replicas, and a process that is alone, have nobody to ask."""

    def __init__(self, pipe: Pipeline, will_be_parallel: bool) -> None:
        ours = parallel.group_of(pipe) or (find_group(None, None) if will_be_parallel else None)
        self._groups = [ours] if ours else internals.parallel_groups(next(iter(pipelines.denoisers(pipe).values())))
        self._device = internals.execution_device(pipe)
        self._interrupted = False
        self.is_first = all(group.rank() == 0 for group in self._groups)
        self.size = int(self.total(1)[0])

    def largest(self, *values: float) -> list[float]:
        return self._reduced(values, "MAX")

    def total(self, *values: float) -> list[float]:
        return self._reduced(values, "SUM")

    def _reduced(self, values: Sequence[float], operation: str) -> list[float]:
        if not self._groups:
            return list(values)
        reduced = torch.tensor(values, dtype=torch.float64, device=self._device)
        for group in self._groups:
            dist.all_reduce(reduced, getattr(dist.ReduceOp, operation), group)
        return reduced.tolist()

    @contextmanager
    def together(self) -> Iterator[None]:
        """The ranks leave the block at the same time, and if one of them raises, all do."""
        try:
            yield
        except parallel.RanksLost:
            raise
        except Exception as error:
            self._share(error)
            raise
        self._share(None)

    def _share(self, error: Exception | None) -> None:
        own = 0 if error is None else 1 + (dist.get_rank() if self._groups else 0)
        failed, interrupted = self.largest(own, self._interrupted)
        if failed:
            text = f"{type(error).__name__}: {error}" if own == failed else ""
            shared = self.largest(*text.encode(errors="replace")[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0"))
            if error is None:
                text = bytes(map(int, shared)).rstrip(b"\0").decode(errors="ignore")
                raise RuntimeError(f"rank {failed - 1:.0f} raised {text}")
        elif interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def interrupts_deferred(self) -> Iterator[None]:
        """Ctrl-C reaches each rank at another point, so it waits for the end of `together`. A second one does not."""

        def note(*_: object) -> None:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True

        with ExitStack() as stack:
            can_defer = self._groups and threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM) if can_defer else ():
                if signal.getsignal(number) is signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, note))
            yield
