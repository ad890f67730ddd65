"""The server in `examples/`."""

import asyncio

import diffusers
import pytest
import torch

import cache_dit
from examples import server
from tests.support.loops import TEXTS, Field, Pipeline

MODEL = Field()


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)


def noise(seed, side=8):
    return torch.randn(1, 3, 3, side, 8, generator=torch.Generator().manual_seed(seed))


class Alone(Pipeline):
    def __call__(self, x, steps):
        self.scheduler.set_timesteps(steps)
        for t in self.scheduler.timesteps:
            x = self.scheduler.step(self.transformer(x, t[None], TEXTS[0])[0], t, x)[0]
        return x


def test_each_request_gets_a_cached_pipelines_picture_whatever_happens_around_it():
    requests, batches = [(noise(0), 20), (noise(1), 30), (noise(2, side=4), 15), (noise(3), 12)], []

    def model(x, t):
        batches.append(t.tolist())
        if x.shape[3] == 2:
            raise MemoryError
        return torch.cat([MODEL(*row, TEXTS[0])[0] for row in zip(x.split(1), t.split(1), strict=True)])

    async def serve():
        served, tasks = server.Server(model, flow(), max_batch=3, speedup=3), []
        dropped, failing = (asyncio.create_task(served.generate(noise(9, side), 300)) for side in (8, 2))
        for request in requests:
            tasks.append(asyncio.create_task(served.generate(*request)))
            arrived = len(batches)
            while len(batches) < arrived + 2:
                await asyncio.sleep(0)
        dropped.cancel()
        with pytest.raises(MemoryError):
            await failing
        return await asyncio.gather(*tasks)

    pipe = cache_dit.enable_cache(Alone(flow()), speedup=3)
    for request, result in zip(requests, asyncio.run(serve()), strict=True):
        assert result.equal(pipe(*request))
    assert max(len(set(batch)) for batch in batches) == max(map(len, batches)) == 3


@pytest.mark.slow
def test_it_runs_and_computes_only_what_each_request_needs(capsys):
    asyncio.run(server.main())
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.count(",") + 1 for line in lines if "timesteps" in line) == 28 // 3 + 6 + 6
    assert sum("steps done" in line for line in lines) == 3
