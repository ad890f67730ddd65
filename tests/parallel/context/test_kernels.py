"""Attention backends that never call scaled_dot_product_attention, and the kernels that ring picks."""

import gc
import inspect
import math
import time
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import cache_dit
from benchmarks.launch import LAYOUTS, error, on_ranks
from cache_dit.models import blocks
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.context.attention import exchange as attention
from cache_dit.parallel.context.attention.kernels import Kernel, check_ring
from tests.parallel import cases

dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
REGISTRY, SAGE = dispatch._AttentionBackendRegistry, dispatch.AttentionBackendName.SAGE
HEADS_SEEN = []


def by_hand(query, key, value, attn_mask, scale):
    """Bent logits, so that the result tells this backend from torch's."""
    HEADS_SEEN.append(query.shape[2])
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[3] ** -0.5)
    scores = scores + 0.05 * scores.sin()
    if attn_mask is not None:
        attn_mask = attn_mask[:, None, None] if attn_mask.shape == key.shape[:2] else attn_mask
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), value), scores.logsumexp(-1)


def without_lse(query, key, value, attn_mask=None, scale=None):
    return by_hand(query, key, value, attn_mask, scale)[0]


def with_lse(change):
    def backend(query, key, value, attn_mask=None, scale=None, return_lse=False):
        out, lse = by_hand(query, key, value, attn_mask, scale)
        return (out, change(lse)) if return_lse else out

    return backend


def like_flash_3_hub(query, key, value, attn_mask=None, scale=None, return_attn_probs=False):
    return with_lse(lambda lse: lse)(query, key, value, attn_mask, scale, return_attn_probs)


def windowed(query, key, value):
    """Its result depends on the order of the tokens, as sparse kernels' does."""
    near = (torch.arange(query.shape[1])[:, None] - torch.arange(key.shape[1])).abs() < 5
    return by_hand(query, key, value, near[None, None], None)[0]


def use(model, backend):
    """Only forked ranks call this, so the registry need not be restored."""
    REGISTRY.register(SAGE)(backend)
    for module in model.modules():
        if hasattr(getattr(module, "processor", None), "_attention_backend"):
            module.processor._attention_backend = SAGE
    cache_dit.disable_parallelism(model)
    return model


@pytest.mark.matrix
@torch.no_grad()
def test_ulysses_runs_any_backend_on_its_own_heads():
    def work(rank):
        for name, backend in [("flux", windowed), ("wan", without_lse), ("qwen_padded_batch", without_lse)]:
            model, inputs = cases.CASES[name]()
            plain, expected = model(**inputs), use(model, backend)(**inputs)
            heads, before = HEADS_SEEN[-1], dict(REGISTRY._backends)
            HEADS_SEEN.clear()
            got = cache_dit.enable_parallelism(model, 2)(**inputs)
            assert error(got, expected) < 2e-6 < error(got, plain), name
            assert HEADS_SEEN[0] == heads // 2 and REGISTRY._backends == before

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
@torch.no_grad()
def test_every_case_that_uses_diffusers_backends():
    built = {name: make() for name, make in cases.CASES.items()}

    def work(rank):
        used = set()
        for name, (model, inputs) in built.items():
            HEADS_SEEN.clear()
            expected = use(model, without_lse)(**inputs)
            if HEADS_SEEN:  # other processors call torch themselves, whatever the backend
                used.add(name)
                assert error(cache_dit.enable_parallelism(model, 2)(**inputs), expected) < 1e-5, name
        return used

    assert on_ranks(2, work)[0] > {"flux", "flux2", "wan", "z_image_30_heads", "hunyuan_video", "ltx_video"}


@torch.no_grad()
def test_ring_needs_the_log_sum_exp_in_any_layout_and_base():
    model, inputs = cases.CASES["flux"]()

    def work(rank):
        forms = (lambda lse: lse, lambda lse: lse.mT / math.log(2), lambda lse: lse.transpose(0, 1).flatten(1))
        for backend in (*map(with_lse, forms), like_flash_3_hub):
            expected = use(model, backend)(**inputs)
            assert error(cache_dit.enable_parallelism(model, ring_size=2)(**inputs), expected) < 2e-6
        for backend in (without_lse, with_lse(torch.exp), with_lse(lambda lse: (lse,).unflatten())):
            with pytest.raises(ValueError, match="'sage' attention backend, which does not return the log-sum-exp"):
                cache_dit.enable_parallelism(use(model, backend), ring_size=2)(**inputs)

    on_ranks(2, work, timeout=30)


def test_a_backend_can_be_tried_for_ring_before_any_call(monkeypatch):
    for backend, raises in (
        (like_flash_3_hub, nullcontext()),
        (without_lse, pytest.raises(Unshardable, match="'sage'")),
    ):
        monkeypatch.setitem(REGISTRY._backends, SAGE, backend)
        monkeypatch.setitem(REGISTRY._supported_arg_names, SAGE, set(inspect.signature(backend).parameters))
        with raises:
            check_ring("sage")


def test_a_refusal_in_the_ring_leaves_no_transfer_behind():
    """One that is dropped before the other rank has begun its own would block the next collective."""

    def work(rank):
        group, q = RankGroup(torch.distributed.group.WORLD), torch.ones(1, 4, 2, 8)
        use(cases.CASES["flux"]()[0], without_lse)  # registers the backend
        time.sleep(0.3 * rank)
        with pytest.raises(Unshardable, match="does not return the log-sum-exp"):
            attention.attend(group, q, q, q, None, (8,), (8,), Kernel("sage"))
        gc.collect()  # the traceback holds the transfers
        return group.all_gather(torch.tensor(rank)).tolist()

    assert on_ranks(2, work, timeout=15) == [[0, 1]] * 2


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__:
            self.seen.add(func.__name__.split(".")[0])
        return func(*args, **kwargs or {})


class PinnedProcessor:
    def __call__(self, attn, x, encoder_hidden_states=None, attention_mask=None):
        q = attn.to_q(x).unflatten(2, (2, -1)).transpose(1, 2)
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot trace diffusers' look-up of a chosen backend")
@torch.no_grad()
def test_compiled_blocks_keep_the_chosen_kernel():
    wan, inputs = cases.built("WanTransformer3DModel", num_layers=1)
    stack = cases.Stack().eval()
    for block in stack.blocks:
        block.attn1.set_processor(PinnedProcessor())

    def work(rank):
        def flash_is_used(model, inputs):
            with torch.compiler.set_stance("force_eager"):
                expected, names = model(**inputs), set()
            for block in blocks.find_blocks(model):
                block.compile(fullgraph=True, backend="aot_eager")
            for layout in LAYOUTS[2]:
                assert error(cache_dit.enable_parallelism(model, *layout)(**inputs), expected) < 1e-5
                with torch.profiler.profile() as profile:
                    model(**inputs)
                names |= {event.name for event in profile.events()}
            cache_dit.disable_parallelism(model)
            assert ("cache_dit::attention" in names) == (model is wan)  # a user's processor runs uncompiled
            return any("flash_attention" in name for name in names)

        assert not flash_is_used(stack, {"x": torch.ones(1, 9, 8).cumsum(1)})
        wan.set_attention_backend("_native_math")
        assert not flash_is_used(wan, inputs)
        use(wan, with_lse(lambda lse: lse))
        assert not flash_is_used(wan, inputs)

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("choice", "name", "masked"),
    [
        (SDPBackend.CUDNN_ATTENTION, "cudnn", False),
        (SDPBackend.CUDNN_ATTENTION, "cudnn", True),
        (SDPBackend.FLASH_ATTENTION, "flash", False),
        (SDPBackend.EFFICIENT_ATTENTION, "efficient", True),
    ],
)
def test_ring_calls_the_cuda_kernel_that_torch_chooses(choice, name, masked, monkeypatch):
    """Fake tensors check each kernel's arguments and shapes, but cannot make torch's choice."""
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *args, **kwargs: int(choice))
    monkeypatch.setattr("cache_dit.parallel.context.attention.kernels._lse_form", lambda *_: ("bhq", 1))
    with FakeTensorMode(), Kernels() as kernels:
        q, k = (torch.empty(2, tokens, 3, 20, dtype=torch.bfloat16, device="cuda") for tokens in (37, 41))
        mask = torch.empty(2, 1, 1, 41, dtype=torch.bool, device="cuda") if masked else None
        out, lse = Kernel().with_lse(q, k, k, mask)
    assert kernels.seen == {f"_scaled_dot_product_{name}_attention"}
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:3], torch.float32)


@pytest.mark.parametrize("backend", ["native", "_native_math", "_native_flash"])
def test_torchs_kernels_give_the_log_sum_exp(backend):
    q, k, v = torch.randn(3, 2, 5, 3, 8, generator=torch.manual_seed(0))
    mask = torch.tensor([[1, 0, 1, 1, 0], [0] * 5], dtype=torch.bool)[:, None, None]
    scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5).masked_fill(~mask, -math.inf)
    with Kernels() as kernels:
        out, lse = Kernel(backend).with_lse(q, k, v, mask)
    torch.testing.assert_close(lse, scores.logsumexp(-1).mT)
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v))
    assert bool(kernels.seen) == (backend != "_native_math")


def test_a_kernel_of_torchs_in_base_two_as_on_rocm(monkeypatch):
    q, k, v = torch.randn(3, 2, 5, 3, 8, generator=torch.manual_seed(0))
    expected, flash = Kernel().with_lse(q, k, v, None), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def in_base_two(*args, **kwargs):
        out, lse = flash(*args, **kwargs)
        calls.append(lse.shape)
        return out, lse / math.log(2)

    calls = []
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", in_base_two)
    for _ in range(2):
        torch.testing.assert_close(Kernel().with_lse(q, k, v, None), expected)
    assert len(calls) == 3  # it is tried once
