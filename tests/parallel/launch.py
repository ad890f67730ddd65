"""Run a function on several gloo ranks. They are forked, so they start at once and inherit the test's models."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # every rank needs it, so import it once
import torch.distributed as dist

import cache_dit.parallel.blockwise  # noqa: F401
from cache_dit import trees

LAYOUTS = {2: [(2, 1), (1, 2)], 3: [(3, 1), (1, 3)], 4: [(2, 2), (4, 1), (1, 4)]}  # (ulysses, ring) by rank count


def on_ranks(size, work, timeout=120):
    """What `work(rank)` returns on each rank, or None where the process died. An exception fails the test."""
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        processes = [fork.Process(target=_rank, args=(rank, size, work, folder, timeout)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(1200)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        failures = [f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.error"))]
        assert not failures, "\n".join(failures)
        results = [folder / f"{rank}.result" for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _rank(rank, size, work, folder, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.cuda.is_available = lambda: False  # CUDA does not survive a fork
    try:
        dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=timeout), size, rank)
        with torch.no_grad():
            (folder / f"{rank}.result").write_bytes(pickle.dumps(work(rank)))
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
    sys.stdout.flush()
    os._exit(0)


def error(got, expected):
    """The largest difference between two results; infinite if either holds a NaN."""
    got, expected = trees.tensors(got), trees.tensors(expected)
    assert expected and {p: x.shape for p, x in got.items()} == {p: x.shape for p, x in expected.items()}
    return max((got[path].float() - x.float()).abs().nan_to_num(torch.inf).max().item() for path, x in expected.items())
