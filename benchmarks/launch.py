"""Run a function on several gloo ranks. They are forked, so they start at once and inherit the test's models."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # every rank needs it, so import it once
import torch.distributed as dist

import cache_dit.parallel.context.blockwise  # noqa: F401
from cache_dit import trees

ROOT = Path(__file__).parents[1]
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo" if sys.platform == "linux" else "lo0")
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
                process.join(300)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        failures = [f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.error"))]
        assert not failures, "\n".join(failures)
        results = [folder / f"{rank}.result" for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]


def _rank(rank, size, work, folder, timeout):
    os.environ.update(LOOPBACK)
    torch.cuda.is_available = lambda: False  # CUDA does not survive a fork
    torch.set_num_threads(1)  # rebuilds the forked thread pool now, or two of gloo's threads would race to do so
    try:
        dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=timeout), size, rank)
        with torch.no_grad():
            (folder / f"{rank}.result").write_bytes(pickle.dumps(work(rank)))
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
    sys.stdout.flush()
    os._exit(0)


def torchrun(*program, cwd=ROOT, ranks=2, **env):
    """What fresh processes print, started as a user starts them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node {ranks}".split()
    env = os.environ | LOOPBACK | env
    done = subprocess.run([sys.executable, *command, *program], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def error(got, expected):
    """The largest difference between two results; infinite if either holds a NaN."""
    got, expected = trees.tensors(got), trees.tensors(expected)
    assert expected and {p: x.shape for p, x in got.items()} == {p: x.shape for p, x in expected.items()}
    return max((got[path].float() - x.float()).abs().nan_to_num(torch.inf).max().item() for path, x in expected.items())
