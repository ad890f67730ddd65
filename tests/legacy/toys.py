"""A transformer that is not from diffusers, as servers bring them, with blocks of any forward pattern."""

import torch
from torch import nn

from cache_dit import DBCacheConfig, ForwardPattern


class Block(nn.Module):
    """The streams have one shape, and each output resembles the other's input: only the pattern tells them apart."""

    def __init__(self, pattern):
        super().__init__()
        self.pattern, self.mix, self.runs = pattern, nn.Linear(8, 8), 0

    def forward(self, hidden_states, encoder_hidden_states=None, scale=1.0):
        self.runs += 1
        h = hidden_states
        e = h.flip(1) if encoder_hidden_states is None else encoder_hidden_states
        outputs = {
            "hidden_states": 0.3 * h + 0.7 * e + 0.1 * scale * self.mix(h).tanh(),
            "encoder_hidden_states": h.sin(),
        }
        values = tuple(outputs[name] for name in self.pattern.Out)
        return values[0] if len(values) == 1 else values


class Toy(nn.Module):
    def __init__(self, pattern=ForwardPattern.Pattern_2, length=5):
        super().__init__()
        torch.manual_seed(0)
        self.pattern, self.blocks = pattern, nn.ModuleList(Block(pattern) for _ in range(length))

    def forward(self, hidden_states, encoder_hidden_states, timestep):
        h, e = self.through(self.blocks, hidden_states, encoder_hidden_states, timestep)
        return torch.stack([h, e])

    def through(self, blocks, h, e, timestep):
        for block in blocks:
            output = block(*(h, e)[: len(self.pattern.In)], scale=timestep)
            named = dict(zip(self.pattern.Out, [output] if self.pattern.Return_H_Only else output, strict=True))
            h, e = named["hidden_states"], named.get("encoder_hidden_states", e)
        return h, e


def inputs(step, branch=0, batch=1):
    noise = torch.randn(4, batch, 3, 8, generator=torch.Generator().manual_seed(1))
    return noise[0] + 0.05 * step * noise[1], noise[2 + branch], 1 - step / 50


@torch.no_grad()
def trace(model, steps, branches=1, watched=-1):
    """A digit for each call: 1 if the `watched` block ran."""
    block, digits = getattr(model.blocks[watched], "_orig_mod", model.blocks[watched]), ""
    for step in range(steps):
        for branch in range(branches):
            before = block.runs
            model(*inputs(step, branch))
            digits += str(block.runs - before)
    return digits


def eager(kind=DBCacheConfig, **settings):
    """Skips whatever it may after two steps."""
    return kind(**{"Fn_compute_blocks": 1, "max_warmup_steps": 2, "residual_diff_threshold": 1.0} | settings)
