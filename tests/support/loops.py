"""A model of plain formulas, and loops and a pipeline around it: quick, yet it denoises."""

import functools

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.fidelity import loops

# Keywords for `enable_cache`. Each skips a good part of a `Field`'s work.
_BLOCKS = {"max_warmup_steps": 3, "max_continuous_cached_steps": 2, "residual_diff_threshold": 1}
POLICIES = {
    "steps": {"speedup": 2},
    "blocks": {"cache_config": cache_dit.DBCacheConfig(Fn_compute_blocks=1, **_BLOCKS)},
    "layers": {"cache_config": cache_dit.LayerCacheConfig("blocks.*.attn")},
}
each_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


class Field(torch.nn.Module):
    """The exact flow of Gaussian data around the prompt, through blocks that a block or layer cache can skip."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(3))
        self.requires_grad_(False)

    def forward(self, x, timestep, text):
        sigma, mean, h = timestep.float().max() / 1000, text.mean(), x.float()
        for block in self.blocks:
            h = block(h)
        velocity = (sigma - 0.25 * (1 - sigma)) / (sigma**2 + 0.25 * (1 - sigma) ** 2) * (h - (1 - sigma) * mean) - mean
        return (velocity.to(x.dtype),)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.runs = torch.nn.Linear(8, 8), 0
        self.attn.register_forward_hook(self.count)

    def count(self, *_):
        self.runs += 1

    def forward(self, h):
        return h + 0.05 * self.attn(h).tanh()


def work(model):
    """How often a `Field`'s last layer has run."""
    return model.blocks[-1].runs


def notes(target):
    return " ".join(cache_dit.summary(target, logging=False)[-1].notes)


TEXTS = torch.full((2, 4), 0.5), torch.zeros(2, 4)


sample = functools.partial(loops.sample, texts=TEXTS)


@torch.no_grad()
def sample_with(model, scheduler, steps, *, seed=0, stop=None, start=0, texts=TEXTS):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, 3, 3, 8, 8, generator=generator)
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps[start:stop]:
        cond, uncond = (model(x, t.expand(2), text)[0] for text in texts)
        x = scheduler.step(3 * cond - 2 * uncond, t, x)[0]
    return x


class Pipeline:
    def __init__(self, scheduler=None):
        self.transformer, self.scheduler = Field(), scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)

    def __call__(self, steps, **loop):
        return sample_with(self.transformer, self.scheduler, steps, **loop)
