"""Foreign code sees what it would see in one process, so it gives one process's result, or is refused."""

import contextlib
import copy
import functools
import itertools
import types

import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.embeddings import SinusoidalPositionalEmbedding
from torch import nn

import cache_dit
from benchmarks.counters import counted
from benchmarks.launch import LAYOUTS, error, on_ranks
from benchmarks.models import reference, zoo
from cache_dit.models import blocks
from tests.parallel import cases
from tests.support.cases import load

TOKENS = 50  # enough for diffusers' own blocks to be tried on fewer
STEP = types.SimpleNamespace(index=0)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def steps(model, *args, count=3):
    outputs = []
    for STEP.index in range(count):
        outputs.append(model(*args))
    return outputs


def outcomes(changes, mode=torch.no_grad, compiled=False, ring=False):
    """For each change to a model: "same" as one process over three steps, or "refused". Anything else fails."""
    torch.manual_seed(0)
    stock, x = cases.Stack().eval(), torch.randn(2, TOKENS, 8)

    def work(rank):
        found = {}
        for name, change in changes.items():
            alone, model = copy.deepcopy(stock), copy.deepcopy(stock)
            change(alone), change(model)
            if compiled:  # the block that the changes are made to
                torch.compiler.reset()
                model.blocks[-1].compile(backend="eager", fullgraph=True)
            with mode():
                expected = steps(alone, x)
                try:
                    got = steps(cache_dit.enable_parallelism(model, ring_size=1 + ring, ulysses_size=2 - ring), x)
                except ValueError as refusal:
                    assert "cannot be sharded" in str(refusal), name
                    found[name] = "refused"
                else:
                    assert error(got, expected) < 1e-5, name
                    found[name] = "same"
        return found

    first, second = on_ranks(2, work, timeout=30)
    assert first == second
    return first


def late_hook(change, layer):
    """On the last block only, from the second step, and beside hooks that only watch."""

    def install(model):
        for block in model.blocks[:-1]:
            block.get_submodule(layer).register_forward_hook(lambda *_: None)
        model.blocks[-1].get_submodule(layer).register_forward_hook(
            lambda _, args, x: change(x) if STEP.index else None
        )

    return install


def in_place(x):
    x.data[:, 30:] *= 2


def half_the_batch(x):
    x[1:, :, :4] += 1


TOKENWISE = {
    "scaled": lambda x: 0.5 * x + torch.arange(8.0),
    "in place": half_the_batch,
    "normalised": lambda x: x / x.norm(dim=-1, keepdim=True),
    "projected": lambda x: F.linear(x, torch.eye(8).flip(0)),
    "logged": lambda x: print(x.shape, x.mean().item(), end="") or x,
    "checked": lambda x: print("too large") if x.isnan().any() or x.norm() > 1e6 else None,
}
MIXING = {
    "centred": lambda x: x - 1e-6 * x.mean(1, keepdim=True),
    "by position": lambda x: x * torch.linspace(1, 2, x.shape[1])[:, None],
    "first token": lambda x: torch.cat([-x[:, :1], x[:, 1:]], 1),
    "far tokens": in_place,
    "by value": lambda x: x / x.abs().max().item(),
    "by length": lambda x: x * len(x[0]),
    "at full length only": lambda x: -x if x.shape[1] == TOKENS else None,
    "above a total": lambda x: -x if x.isfinite().sum() > 0.7 * 2 * TOKENS * 8 else None,
    "noise": lambda x: x + torch.randn(x.shape, generator=torch.manual_seed(0)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "mode"), [("", torch.no_grad), ("attn1.to_v", torch.inference_mode)])
def test_a_hook_may_change_the_tokens_in_any_way(layer, mode):
    changes = {name: late_hook(change, layer) for name, change in (TOKENWISE | MIXING).items()}
    assert outcomes(changes, mode) == dict.fromkeys(changes, "same")


def test_hooks_that_count_their_calls_or_lie_outside_the_blocks():
    def counting(model):
        calls = itertools.count()
        model.blocks[0].ff.register_forward_pre_hook(lambda _, args: (args[0] * next(calls),))

    def on_the_residual(model):  # the block goes on to use the tensor that this changes
        model.blocks[1].norm3.register_forward_pre_hook(lambda _, args: in_place(args[0]))

    def on_the_model(model):
        model.register_forward_hook(lambda _, args, x: x.cumsum(1))

    def outside(model):
        model.norm.register_forward_hook(lambda _, args, x: x - x.mean(1, keepdim=True))

    changes = {change.__name__: change for change in (counting, on_the_residual, on_the_model, outside)}
    assert outcomes(changes) == dict.fromkeys(changes, "same")


def test_code_is_still_the_users_behind_one_of_torchs_decorators_or_a_partial():
    def centred(x):
        return x - STEP.index * x.mean(1, keepdim=True)

    def hook(model):
        model.blocks[-1].ff.register_forward_hook(torch.no_grad()(lambda _, args, x: centred(x)))

    def forward(model):
        model.blocks[-1].ff.forward = torch.compiler.disable(centred)

    def method(model):
        model.blocks[-1].ff.net[0].gelu = types.MethodType(lambda _, x: centred(x), model.blocks[-1].ff.net[0])

    def partial(model):
        model.blocks[-1].ff.net[0].gelu = functools.partial(centred)

    changes = {change.__name__: change for change in (hook, forward, method, partial)}
    assert outcomes(changes) == dict.fromkeys(changes, "same")


def test_one_rank_may_watch_the_whole_sequence_but_not_change_it(caplog):
    model, x, seen = cases.Stack().eval(), torch.randn(1, TOKENS, 8), []

    def watch():
        def hook(module, args, out):
            seen.extend([args[0], out, sdpa(out[None], out[None], out[None]), model.norm.forward(out)])

        return [part.register_forward_hook(hook) for part in (model.blocks[0], model.blocks[1].attn1, model.norm)]

    handles = watch()
    (expected, alone), whole = counted(model, x), seen.copy()
    seen.clear()
    for handle in handles:
        handle.remove()

    def work(rank):
        cache_dit.enable_parallelism(model)(x)
        assert not rank or watch()
        got, counts = counted(model, x)
        assert error(got, expected) < 1e-5 and counts.products < 0.55 * alone.products
        assert (error(seen, whole) < 1e-5 and {*map(type, seen)} == {torch.Tensor}) if rank else not seen
        assert rank or "run uncompiled" in caplog.text
        for factors in ((1, 1.0001), (2, 3)):
            handle = model.blocks[0].register_forward_hook(lambda *call, by=factors[rank]: call[2].mul_(by))
            with pytest.raises(ValueError, match="the ranks were given different"):
                model(x)
            handle.remove()
        assert error(model(x), expected) < 1e-5

    on_ranks(2, work, timeout=30)


def test_one_rank_may_wrap_a_forward_if_the_result_is_the_same():
    model, x, lengths = cases.Stack().eval(), torch.randn(1, TOKENS, 8), []
    expected, part, factor = model(x), model.blocks[1].ff, [1]

    def work(rank):
        if rank:
            part.forward = lambda x: lengths.append(len(x.tolist()[0])) or factor[0] * type(part).forward(part, x)
        assert error(cache_dit.enable_parallelism(model)(x), expected) < 1e-5 and lengths == [TOKENS] * rank
        factor[0] = 2
        with pytest.raises(ValueError, match="different values"):
            model(x)

    on_ranks(2, work, timeout=30)


def during_the_call(change):
    """`change(model)` returns a context, in which the model's own `forward` then runs."""

    def install(model):
        def forward(x):
            with change(model) if STEP.index else contextlib.nullcontext():
                return type(model).forward(model, x)

        model.forward = forward

    return install


@pytest.mark.slow
@pytest.mark.parametrize("ring", [False, True])
def test_code_that_is_added_in_mid_call_or_after_the_first(ring):
    def centred(module, args, x):
        return x - x.mean(1, keepdim=True)

    @contextlib.contextmanager
    def swapped(model):
        before = model.blocks[-1].attn1.processor
        yield processor(ATTENTIONS["starts to mix"])(model)
        model.blocks[-1].attn1.set_processor(before)

    def by_a_hook(model):
        def add(*_):
            model.blocks[2].ff.register_forward_hook(centred)

        model.blocks[0].register_forward_hook(add)

    def method_between_calls(model):
        def override(*_):
            model.blocks[1].ff.net[0].gelu = functools.partial(centred, None, None)

        model.register_forward_hook(override)

    changes = {
        "on a block": during_the_call(lambda model: model.blocks[1].register_forward_hook(centred)),
        "in a block": during_the_call(lambda model: model.blocks[1].attn1.register_forward_hook(centred)),
        "after the blocks": during_the_call(lambda model: model.norm.register_forward_hook(centred)),
        "a processor": during_the_call(swapped),
    }
    changes |= {change.__name__: change for change in (by_a_hook, method_between_calls)}
    assert outcomes(changes, ring=ring) == dict.fromkeys(changes, "same")


def test_one_rank_may_watch_with_a_hook_that_it_adds_in_mid_call():
    model, x, seen = cases.Stack().eval(), torch.randn(1, TOKENS, 8), []
    watch = during_the_call(lambda model: model.blocks[1].ff.register_forward_hook(lambda *call: seen.append(call[2])))
    watched = copy.deepcopy(model)
    watch(watched)
    expected, whole = steps(watched, x), seen.copy()

    def work(rank):
        assert error(steps(cache_dit.enable_parallelism(watched if rank else model), x), expected) < 1e-5
        assert error(seen[len(whole) :], whole) < 1e-5 if rank else len(seen) == len(whole)

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"ulysses_size": 2}, {"ring_size": 2, "shard_weights": True}], ids=str)
def test_reading_a_tensor_on_one_rank_is_refused_and_the_next_call_is_served(settings):
    stock, x, readers = cases.Stack().eval(), torch.randn(1, TOKENS, 8), []

    def read(y):
        return (torch.distributed.get_rank() in readers and y.norm().item(), y)[1]

    def between_blocks(model):
        model.forward = lambda x: model.norm(model.blocks[2](read(model.blocks[1](model.blocks[0](x)))))

    expected = stock(x)
    changes = processor(lambda q, k, v: sdpa(read(q), k, v)), processor(lambda *qkv: read(sdpa(*qkv))), between_blocks

    def work(rank):
        for change in changes:
            change(model := copy.deepcopy(stock))
            cache_dit.enable_parallelism(model, **settings)
            for reader in range(2):
                readers[:] = [reader]
                with pytest.raises(ValueError, match="must read the same tensors on all ranks"):
                    model(x)
            readers[:] = [0, 1]
            assert error(model(x), expected) < 1e-5

    on_ranks(2, work, timeout=20)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"ulysses_size": 2}, {"ring_size": 2}, {"cfg_size": 2}, {"vae": True}], ids=str)
def test_one_rank_may_watch_a_pipeline(settings):
    pipe, seen = reference.load("pixart"), []
    run, stack = functools.partial(reference.generate, pipe, 0, 2), pipe.transformer.transformer_blocks

    def watch():
        parts = pipe.transformer, stack[1], stack[0].attn1.to_q, pipe.vae.decoder.conv_out
        return [part.register_forward_hook(lambda *call: seen.append(call[2][0].float().mean())) for part in parts]

    handles = watch()
    expected, whole = run(), seen.copy()
    seen.clear()
    for handle in handles:
        handle.remove()

    def work(rank):
        cache_dit.enable_parallelism(pipe, **settings)
        assert error(run(), expected) < 1e-4
        assert not rank or watch()
        assert error(run(), expected) < 1e-4 and (not rank or error(seen, whole) < 1e-4)

    on_ranks(2, work, timeout=30)


def test_a_global_hook_sees_every_module():
    model, x, shapes = cases.Stack().eval(), torch.randn(1, TOKENS, 8), []

    def seen():
        shapes.clear()
        with nn.modules.module.register_module_forward_hook(lambda *call: shapes.append(call[2].shape)):
            return model(x), shapes.copy()

    expected, all_shapes = seen()
    for got, found in on_ranks(2, lambda rank: cache_dit.enable_parallelism(model) and seen()):
        assert error(got, expected) < 1e-5 and found == all_shapes


def processor(attend):
    """`attend(q, k, v)` takes the place of attention, in the last block only."""

    class Processor:
        def __call__(self, attn, x, encoder_hidden_states=None, attention_mask=None):
            q, k, v = (f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (attn.to_q, attn.to_k, attn.to_v))
            return attn.to_out[0](attend(q, k, v).transpose(1, 2).flatten(2))

    return lambda model: model.blocks[-1].attn1.set_processor(Processor())


def window(tokens, radius):
    places = torch.arange(tokens)
    return (places[:, None] - places).abs() <= radius


sdpa, WINDOWS = F.scaled_dot_product_attention, [window(TOKENS, radius) for radius in (9, 5, 2)]
ATTENTIONS = {
    "mask appears": lambda q, k, v: sdpa(q, k, v, window(TOKENS, 5) if STEP.index else None),
    "mask goes": lambda q, k, v: sdpa(q, k, v, None if STEP.index else window(TOKENS, 5)),
    "stored mask changes": lambda q, k, v: sdpa(q, k, v, WINDOWS[STEP.index]),
    "mask by its own length": lambda q, k, v: sdpa(q, k, v, window(q.shape[2], 5)),
    "scale changes": lambda q, k, v: sdpa(q, k, v * (1.0 + STEP.index), scale=0.3 + STEP.index),
    "mask by its own length appears": lambda q, k, v: sdpa(q, k, v, window(q.shape[2], 5) if STEP.index else None),
    "padding mask gives way to a stored one": lambda q, k, v: sdpa(
        q, k, v, [WINDOWS[0][:1].expand(q.shape[2], -1), WINDOWS[1]][STEP.index > 0]
    ),
    "mask appears at full length only": lambda q, k, v: sdpa(
        q, k, v, WINDOWS[1] if q.shape[2] == TOKENS and STEP.index else None
    ),
    "starts to mix": lambda q, k, v: sdpa(q, k, v - v.mean(2, keepdim=True) if STEP.index else v),
    "window narrows": lambda q, k, v: sdpa(q, k, v, window(q.shape[2], 9 - STEP.index)),
    "ramp fades in": lambda q, k, v: sdpa(q, k, v * (1 + STEP.index * torch.arange(v.shape[2])[:, None])),
    "ramp fades in late": lambda q, k, v: sdpa(
        q, k, v + [0.0, 0.0, 0.1][STEP.index] * torch.arange(v.shape[2])[:, None]
    ),
    "far tokens": lambda q, k, v: sdpa(q, k, torch.cat([v[:, :, :40], -v[:, :, 40:]], 2)),
    "by hand": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "fewer keys": lambda q, k, v: sdpa(q, k[:, :, ::3], v[:, :, ::3]),
    "the first sample's keys": lambda q, k, v: sdpa(q, k[:1].expand_as(k), v[[0, 0]]),
    "by value": lambda q, k, v: sdpa(q, k, v if v[:, :, -1].sum() > 0 else -v),
    "a custom operator": lambda q, k, v: torch.ops.aten.cumsum_(v, 2),
}
REFUSED = {
    "turns causal": lambda q, k, v: sdpa(q, k, v, is_causal=STEP.index > 0),
    "a kernel outside torch": lambda q, k, v: v.data_ptr() and v,
}


@pytest.mark.slow
@pytest.mark.parametrize("ring", [False, True])
def test_a_processor_that_changes_between_steps(ring):
    found = outcomes({name: processor(attend) for name, attend in (ATTENTIONS | REFUSED).items()}, ring=ring)
    assert found == dict.fromkeys(ATTENTIONS, "same") | dict.fromkeys(REFUSED, "refused")


@pytest.mark.slow
def test_the_same_in_compiled_blocks():
    changes = {name: processor(ATTENTIONS[name]) for name in ["mask appears", "starts to mix"]}
    changes |= {layer: late_hook(MIXING["centred"], layer) for layer in ("", "ff")}
    assert outcomes(changes, compiled=True) == dict.fromkeys(changes, "same")


def make_foreign(model):
    for block in blocks.find_blocks(model):
        block.__class__ = type("Custom", (type(block),), {})
    return model


@pytest.mark.slow
def test_every_models_blocks_are_right_on_the_sharded_tensor():
    """So it serves for the operations that real processors use, and in the common models hardly ever gathers."""
    names = [
        "flux_controlnet",
        "flux2",
        "wan",
        "qwen_padded_batch",
        "sd3",
        "pixart",
    ]
    built = {name: cases.CASES[name]() for name in [*names, "flux_fewer_text_tokens_than_ranks"]}
    unshardable = ("Cosmos3OmniTransformer", "SanaTransformer2DModel", "AnyFlowFARTransformer3DModel")
    built |= {name: zoo.build(name) for name in zoo.MODELS if hasattr(diffusers, name) and name not in unshardable}
    expected = {name: model(**inputs) for name, (model, inputs) in built.items()}

    def work(rank):
        for index, (name, (model, inputs)) in enumerate(built.items()):
            cache_dit.enable_parallelism(make_foreign(model), *LAYOUTS[2][index % 2])
            assert error(model(**inputs), expected[name]) < 1e-4, name
            assert name not in names or cases.gathers(model) <= 2, name

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_caches_around_a_block_with_a_hook(name):
    pipe = load(name)
    policies = [
        cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.4),
        cache_dit.LayerCacheConfig("*blocks.*.attn*", interval=3),
    ]
    uncached = reference.generate(pipe, 0, 5)
    expected = [reference.generate(cache_dit.enable_cache(pipe, policy), 0, 5) for policy in policies]
    assert all(error(picture, uncached) > 1e-3 for picture in expected)

    def work(rank):
        assert rank or blocks.find_blocks(pipe.transformer)[1].register_forward_hook(lambda *_: None)
        cache_dit.enable_parallelism(pipe)
        for policy, picture in zip(policies, expected, strict=True):
            assert error(reference.generate(cache_dit.enable_cache(pipe, policy), 0, 5), picture) < 1e-4

    on_ranks(2, work, timeout=30)


class Positions(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, x):
        return x + self.table[: x.shape[1]]


@pytest.mark.slow
def test_a_block_that_differs_from_its_twins_or_counts_its_calls():
    def tables(model):
        for block in model.blocks:
            block.pos_embed = Positions(torch.ones(TOKENS, 8).cumsum(0) * (block is model.blocks[-1]))

    def diffusers_tables(model):
        for block in model.blocks:
            block.pos_embed = SinusoidalPositionalEmbedding(8, TOKENS)
            block.pos_embed.pe[:, : 40 if block is model.blocks[-1] else TOKENS] = 0

    def table_filled_later(model):
        table = torch.zeros(TOKENS, 8)
        model.blocks[-1].pos_embed = Positions(table)
        model.register_forward_pre_hook(lambda *_: table[30:].fill_(STEP.index) is None or None)

    def inference_table_filled_later(model):  # it has no version counter
        with torch.inference_mode():
            table_filled_later(model)

    def forward(model):
        for block in model.blocks:
            block.ff.forward = (lambda x: x.flip(1)) if block is model.blocks[-1] else (lambda x: x)

    def counted(model):
        class Counting(AttnProcessor2_0):
            def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
                self.controller.calls += 1
                return super().__call__(attn, hidden_states) * (self.controller.calls < 3)

        model.blocks[-1].attn1.set_processor(Counting())
        model.blocks[-1].attn1.processor.controller = types.SimpleNamespace(calls=0)

    changes = {change.__name__: change for change in (tables, diffusers_tables, table_filled_later, forward, counted)}
    changes["inference"] = inference_table_filled_later
    assert outcomes(changes, torch.inference_mode) == dict.fromkeys(changes, "same")


def test_ranks_must_have_the_same_adapters():
    model, inputs = cases.CASES["flux"]()
    for name in "ab":
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), name)
    model.set_adapters(["a"], [1.0])
    expected = model(**inputs)

    def work(rank):
        cache_dit.enable_parallelism(model)(**inputs)
        for change in (
            lambda: model.set_adapters(["a"], [1.0 - rank / 100]),
            lambda: model.set_adapters(["ab"[rank]], [1.0]),
            lambda: rank and model.disable_adapters(),
        ):
            change()
            with pytest.raises(ValueError, match="adapters and their scales"):
                model(**inputs)
            model.enable_adapters()
            model.set_adapters(["a", "b"], [1.0, 1.0])
            model.set_adapters(["a"], [1.0])
            assert error(model(**inputs), expected) < 1e-5
        weights = [weight for name, weight in model.named_parameters() if "lora_B.a" in name]
        for weight in weights:  # as hot-swapping does: the same names and scales
            weight.data.mul_(1 + rank)
        with pytest.raises(ValueError, match="same weights, adapters"):
            model(**inputs)
        for weight in weights:
            weight.data.div_(1 + rank)
        model.fuse_lora(lora_scale=1.0 - rank / 10)
        model.unload_lora()
        with pytest.raises(ValueError, match="same weights, adapters"):
            model(**inputs)

    on_ranks(2, work, timeout=30)
