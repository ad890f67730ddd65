"""The host's time for sharded weights and for the weights' checksums, on a narrow FLUX with all 57 blocks.

torchrun --nproc-per-node 2 -m benchmarks.parallel.weights

Times are the CPU's, of all threads of the first rank, so they include gloo's copying.
"""

import os
import statistics
import time

import diffusers
import torch

import cache_dit


def milliseconds(work, repeats=7):
    """The median, after a first run."""
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        work()
        times.append(1e3 * (time.process_time() - start))
    return statistics.median(times[1:])


def sharding(model):
    inputs = torch.randn(1, 16, 64), torch.randn(1, 8, 32), torch.randn(1, 32), torch.ones(1)
    inputs += torch.zeros(16, 3), torch.zeros(8, 3)
    for shard_weights in (False, True):
        cache_dit.enable_parallelism(model, shard_weights=shard_weights)
        yield f"a call with shard_weights={shard_weights}", milliseconds(lambda: model(*inputs))
    cache_dit.disable_parallelism(model)


def checksums(model):
    from cache_dit.models.weights import readable_weights
    from cache_dit.parallel.comm.checksums import checksum, weights_checksum

    large, known = torch.ones(2**26, dtype=torch.bfloat16), {}
    yield "the checksum of 1 GiB in host memory", 8 * milliseconds(lambda: checksum([large]), 3)
    again = milliseconds(lambda: weights_checksum(list(readable_weights([model])), known))
    yield f"the check of {len(known)} unchanged weights, at each request", again


@torch.no_grad()
def main():
    torch.manual_seed(0)
    narrow = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(**narrow, joint_attention_dim=32, pooled_projection_dim=32).eval()
    for measure in (sharding, checksums):
        for name, taken in measure(model):
            if os.environ["RANK"] == "0":
                print(f"{taken:7.1f} ms  {name}", flush=True)


if __name__ == "__main__":
    main()
