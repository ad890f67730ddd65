"""Any operation on a sharded tensor gives what it gives on the whole one, through views and writes too."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.launch import error, on_ranks
from cache_dit.models.tolerance import allclose
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import RULES, gathered, sharded
from cache_dit.parallel.comm.shards import Split

TABLE, WEIGHT = torch.linspace(-1, 1, 9 * 8).view(9, 8).sin(), torch.linspace(0, 9, 64).view(8, 8).cos()


def rotated(x):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(x)
    out[..., 0::2], out[..., 1::2] = a * TABLE[:, :4] - b, a + b * TABLE[:, 4:]
    return out


def through_views(x):
    few, features, flat = x[:, 3:5], x[..., :4], x.view(-1)
    features += 1
    few.mul_(2)
    flat[::5] = 0
    x[0] -= x.mean()
    torch.neg(x[:, 0], out=x[:, -1])
    return x, few, features, flat


def into_a_copy(x):
    copy = (x.transpose(0, 1) * 1).reshape(-1)  # in the order of x, so not a view
    y = x.transpose(0, 1).flatten(0, 1)
    y += 1
    return x, y, copy


ON_THE_SHARD = [
    rotated,
    lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 9, 4, 2)) * 1j).flatten(2),
    lambda x: torch.where(x > 0, TABLE, x.sin()).masked_fill(TABLE < 0, 1) ** 2,
    lambda x: F.layer_norm(F.gelu(F.linear(x, WEIGHT)), (8,)) @ WEIGHT,
    lambda x: x / x.norm(dim=-1, keepdim=True) - x.softmax(-1) * x.var(-1, keepdim=True),
    lambda x: torch.cat([TABLE[None, :2].repeat(2, 1, 1), x], 1).split([2, 2, 7], 1),
    lambda x: torch.stack([x[:, :2, None, 0], x[:, :2, 1:2]], 1).permute(3, 2, 0, 1).to(torch.float64),
    lambda x: F.pad(x, (1, 2)).chunk(2, 0)[1].squeeze(0).mT + x.new_ones(1),
]
GATHERED = [
    through_views,
    into_a_copy,
    lambda x: (x.max(), x.max(1).values, x.sum(), x.var(True), x.softmax(1), x.mean((0, 1))),
    lambda x: (x[:, 1:3], x[:, 4], x[x > 0], x[:, [8, 0]], x.flip(1), x.split(4, 1), torch.where(x > 0)),
    lambda x: (x @ x.mT, x[..., 0, None] * x[:, None, :, 0], F.layer_norm(x, (9, 8)), F.pad(x, (0, 0, 1, 0))),
    lambda x: (torch.ones(2, 9, 8).add_(x), x.reshape(2, 3, 3, 8), x.view(-1, 8), torch.cat([x, x[:, 1:]], 1)),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operations_give_the_whole_tensors_result_and_only_those_that_must_gather(mode):
    x = torch.randn(2, 9, 8, generator=torch.Generator().manual_seed(0))

    def work(rank):
        group = RankGroup(torch.distributed.group.WORLD)
        for index, operation in enumerate(ON_THE_SHARD + GATHERED):
            with mode():
                before = group.gathers
                got = operation(sharded(x, Split(-2, (2, 7)), group).clone())  # one rank owns none of the first two
                assert (group.gathers > before) == (operation in GATHERED), index
                assert error(gathered(got), operation(x.clone())) < 1e-5, index

    on_ranks(3, work, timeout=30)


def test_the_table_has_no_operation_that_reduces_or_draws_random_numbers_as_pointwise():
    pointwise = {name for name, rule in RULES.items() if rule is RULES["add"]}
    assert {"sin", "__rsub__", "clamp_", "lerp"} <= pointwise
    assert not pointwise & {"max", "min", "equal", "allclose", "bernoulli", "normal_", "any", "all", "sum", "dropout"}


def test_closeness_follows_the_dtype_and_can_count_each_token():
    x = torch.randn(4000, 16, generator=torch.Generator().manual_seed(0))
    assert allclose(x * 1.0001, x) and not allclose(x * 1.01, x)
    assert allclose(x.bfloat16() * 1.02, x.bfloat16()) and not allclose(x.bfloat16() * 1.1, x.bfloat16())
    assert allclose(x * 1.1, x, torch.int8) and not allclose(x * torch.nan, x) and not allclose(x[:1], x)
    one_wrong = torch.cat([-x[:1], x[1:]])
    assert allclose(one_wrong, x, torch.bfloat16) and not allclose(one_wrong, x, torch.bfloat16, dim=-1)
