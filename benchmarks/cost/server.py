"""The example server under random arrivals and mixed step counts, against a cached pipeline for each request.

python -m benchmarks.cost.server [--requests 24] [--speedup 3]

Host time is this thread's CPU time outside the model. It exits with 1 if the model computes over 1.02 / speedup of
the rows, or if a request costs more host time than in a cached pipeline.
"""

import argparse
import asyncio
import random
import sys
import time

import torch

import cache_dit
from benchmarks.models import reference
from examples.server import Server

STEP_COUNTS = (20, 24, 28, 30, 40)


def flux(pipe):
    """The guided model as `Server` takes it, and the shape of one request's latents."""
    channels = pipe.transformer.config.in_channels // 4
    latents, ids = pipe.prepare_latents(1, channels, 32, 32, torch.float32, "cpu", None)

    def model(x, t, text, pooled, *_):
        return pipe.transformer(x, text, pooled, t / 1000, ids, torch.zeros(text.shape[1], 3)).sample

    return model, latents.shape


def wan(pipe):
    def model(x, t, text, _, no_text, __):
        cond, uncond = (pipe.transformer(x, t, prompt).sample for prompt in (text, no_text))
        return uncond + 3 * (cond - uncond)

    return model, (1, 3, 3, 20, 20)


class Pipeline:
    """The least that a pipeline does, so that its host time is the cache's and the scheduler's."""

    def __init__(self, pipe, model):
        self.transformer, self.scheduler, self.model = pipe.transformer, pipe.scheduler, model

    @torch.no_grad()
    def __call__(self, latents, steps, *conditioning):
        self.scheduler.set_timesteps(steps)
        for t in self.scheduler.timesteps:
            latents = self.scheduler.step(self.model(latents, t[None], *conditioning), t, latents).prev_sample
        return latents


async def serve(server, requests, gap):
    """Requests arrive at random, `gap` seconds apart on average."""
    draw, tasks = random.Random(0), []
    for request in requests:
        tasks.append(asyncio.create_task(server.generate(*request)))
        await asyncio.sleep(draw.expovariate(1 / gap))
    return await asyncio.gather(*tasks)


def measure(build, count, speedup):
    pipe, draw, inside, batches = reference.load(build.__name__), random.Random(0), [], []
    model, shape = build(pipe)
    torch.manual_seed(0)
    requests = [
        (torch.randn(shape), draw.choice(STEP_COUNTS), *reference.embeddings(n, 1, "cpu")) for n in range(count)
    ]
    pipe.transformer.register_forward_pre_hook(lambda *_: inside.append(-time.thread_time()))
    pipe.transformer.register_forward_hook(lambda *_: inside.append(time.thread_time()))
    alone = cache_dit.enable_cache(Pipeline(pipe, model), speedup=speedup)
    for steps in STEP_COUNTS:  # each solver is measured once in a process
        alone(requests[0][0], steps, *requests[0][2:])

    inside.clear()
    start = time.thread_time()
    expected = [alone(*request) for request in requests]
    whole = time.thread_time() - start
    in_pipeline = whole - sum(inside)

    server = Server(lambda *row: batches.append(len(row[0])) or model(*row), pipe.scheduler, speedup=speedup)
    start = time.thread_time()
    results = asyncio.run(serve(server, requests, whole / count / 2))
    in_server = time.thread_time() - start

    share = sum(batches) / sum(request[1] for request in requests)
    error = max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(results, expected, strict=True))
    times = f"{in_server / count * 1e3:.1f} ms | {in_pipeline / count * 1e3:.1f} ms"
    print(f"| {build.__name__} | {share:.1%} | {sum(batches) / len(batches):.1f} | {error:.0e} | {times} |", flush=True)
    return share <= 1.02 / speedup and in_server <= in_pipeline


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--speedup", type=float, default=3)
    args = parser.parse_args()
    print("| Model | Rows computed | Mean batch | Largest difference | Host time | In a cached pipeline |")
    print("|---|---|---|---|---|---|")
    held = [measure(build, args.requests, args.speedup) for build in (flux, wan)]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
