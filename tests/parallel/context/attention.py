"""Random attention across ranks, against torch's own."""

import random

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.launch import error
from cache_dit.parallel.comm.shards import Split
from cache_dit.parallel.context.attention import exchange as attention
from cache_dit.parallel.context.attention.kernels import Kernel


def random_attention_error(group, seed, dtype=torch.float32, device="cpu"):
    """Any runs of tokens, any heads, grouped or not, and any kind of mask."""
    pick, _ = random.Random(seed), torch.manual_seed(seed)
    rows, keys = (tuple(pick.randint(1, 9) for _ in range(pick.randint(1, 2))) for _ in range(2))
    kv_heads = pick.choice([1, 2, 3, 4, 30])
    heads = kv_heads * pick.choice([1, 1, 2, 3])
    q, (k, v) = torch.randn(2, heads, sum(rows), 8), torch.randn(2, 2, kv_heads, sum(keys), 8)
    bias = torch.randn(pick.choice([1, 2]), pick.choice([1, heads]), pick.choice([1, sum(rows)]), sum(keys))
    q, k, v, bias = (x.to(device, dtype) for x in (q, k, v, bias))
    seen = bias >= bias.amax(-1, keepdim=True).clamp(max=1)  # few keys, so that whole chunks are hidden
    mask = pick.choice([None, seen, bias, bias.masked_fill(~seen, -torch.inf), ~seen * torch.finfo(dtype).min])
    mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    scale = pick.choice([None, 0.5])
    exact = mask.float() if mask is not None and mask.is_floating_point() else mask
    expected = scaled_dot_product_attention(q.float(), k.float(), v.float(), exact, scale=scale, enable_gqa=True)
    q, k, v = (group.shard.take(x, Split(-2, layout)) for x, layout in ((q, rows), (k, keys), (v, keys)))
    got = attention.attend(group, *(x.transpose(1, 2) for x in (q, k, v)), mask, rows, keys, Kernel(scale=scale))
    return error(got.transpose(1, 2), group.shard.take(expected, Split(-2, rows)))
