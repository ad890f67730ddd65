"""Several ranks give what one process gives, or the model is refused."""

import diffusers
import peft
import pytest
import torch
from diffusers.models import attention_processor as processors
from diffusers.models.transformers import transformer_flux
from torch import nn

from benchmarks.launch import LAYOUTS, error, on_ranks
from benchmarks.models import reference, zoo
from cache_dit import hooks, parallel, trees
from cache_dit.models import blocks
from tests.parallel import cases

MATRIX = {"flux", "wan", "qwen_padded_batch", "z_image_30_heads", "sd3"}
REFUSED = {
    "AnyFlowFARTransformer3DModel": "BlockMask",
    "Cosmos3OmniTransformer": "causal attention",
    "LatteTransformer3DModel": "a single token",  # the zoo gives these two one frame
    "TransformerTemporalModel": "a single token",
    "MochiTransformer3DModel": "decides what to compute from its inputs' values",
    "SanaTransformer2DModel": "mixes tokens outside attention",
}
pytestmark = pytest.mark.filterwarnings("ignore")


def rows_through_linears(model, inputs):
    """How many token vectors the blocks' self-attention projects to queries in one call."""
    rows = []
    layers = [
        layer
        for block in blocks.find_blocks(model)
        for name, layer in block.named_modules()
        if name.endswith(("to_q", "to_qkv_mlp_proj"))
    ]
    handlers = dict.fromkeys(layers, lambda call: rows.append(call.args[0].shape[:-1].numel()) or call())
    with hooks.scoped(hooks.HookOrder.WEIGHTS, handlers):  # a forward hook would be shown all the tokens
        model(**inputs)
    return sum(rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name in MATRIX)) for name in cases.CASES]
)
@torch.no_grad()
def test_every_layout_matches_one_process(name):  # diffusers 12443
    model, inputs = cases.CASES[name]()
    expected, all_rows = model(**inputs), rows_through_linears(model, inputs)
    # A block's plan depends on the number of ranks but not on their layout, so the variants take turns.
    chosen = slice(None) if name in MATRIX else slice(list(cases.CASES).index(name) % 2, None, 2)

    def work(rank):
        pairs = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        triple = torch.distributed.new_group([1, 2, 3])
        runs = [(pairs[rank // 2], LAYOUTS[2][rank // 2])]
        runs += [(triple, layout) for layout in LAYOUTS[3][chosen] if rank]
        for group, layout in runs + [(None, layout) for layout in LAYOUTS[4][:2][chosen]]:
            parallel.enable_parallelism(model, *layout, group=group)
            assert error(model(**inputs), expected) < 1e-5, layout
        assert cases.gathers(model) == len(inputs.get("x", [0]))  # only the output; Z-Image's is a list of samples
        return rows_through_linears(model, inputs)

    rows = on_ranks(4, work)
    assert max(rows) < 0.36 * all_rows <= 0.36 * sum(rows)


@torch.no_grad()
@pytest.mark.slow
def test_each_zoo_class_is_right_or_refused():
    models = {name: zoo.build(name) for name in zoo.MODELS if hasattr(diffusers, name)}
    expected = {name: model(**inputs) for name, (model, inputs) in models.items() if name not in REFUSED}

    def work(rank):
        for index, (name, (model, inputs)) in enumerate(models.items()):
            if name in REFUSED:
                with pytest.raises(ValueError, match=f"{name} cannot be sharded: it .*{REFUSED[name]}"):
                    parallel.enable_parallelism(model)(**inputs)
            else:
                parallel.enable_parallelism(model, *LAYOUTS[3][index % 2])
                assert error(model(**inputs), expected[name]) < 1e-4, name

    on_ranks(3, work)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", "wan", "pixart"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_reference_pipelines(name, size):
    pipe = reference.load(name)
    expected = reference.generate(pipe, 0, 2)

    def work(rank):
        for layout in LAYOUTS[size][: 2 if size == 2 else 1]:
            assert error(reference.generate(parallel.enable_parallelism(pipe, *layout), 0, 2), expected) < 1e-4

    on_ranks(size, work)


@torch.no_grad()
@pytest.mark.slow
def test_sizes_may_change_between_calls():  # cache-dit 761: from 8 tokens to 7, only one rank's shard changes
    model, stock = cases.CASES["flux"]()
    calls = [stock | cases.flux(image, text) for image, text in [(8, 4), (7, 4), (7, 3), (8, 4), (2, 1), (1, 1)]]
    expected = [model(**inputs) for inputs in calls]

    def work(rank):
        for layout in LAYOUTS[2]:
            parallel.enable_parallelism(model, *layout)
            assert error([model(**inputs) for inputs in calls], expected) < 1e-5

    on_ranks(2, work)


class Between(nn.Module):
    """Does `work` to the stream between two blocks."""

    def __init__(self):
        super().__init__()
        block = diffusers.models.attention.BasicTransformerBlock
        self.blocks = nn.ModuleList(block(8, 2, 4) for _ in range(2))

    def forward(self, x, work):
        return self.blocks[1](work(self.blocks[0](x)))


def write_through_a_view(x):
    view = x[:, :, :3]
    x.sum()
    view.mul_(2)
    return x


def write_under_a_view(x):
    view = x[:, :]
    x[:, 2:5] = 0
    return view


def assign(x):
    x[..., :4] += x[..., 4:]
    return x


@torch.no_grad()
def test_any_work_between_blocks_is_right():
    ramp = torch.arange(7.0)[:, None]
    works = [
        lambda x: x.flip(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x - x.mean(-1, keepdim=True),
        lambda x: nn.functional.layer_norm(x, x.shape[1:]),
        lambda x: x[:, 1:] * ramp[1:],
        lambda x: x[:, :1] * ramp,
        lambda x: ramp - x,
        lambda x: torch.ones(2, 7, 8).add_(x),
        lambda x: torch.cat([x, torch.ones(2, 1, 8), x * ramp], 1),
        lambda x: torch.cat([x, x], 1)[:, 7:] + x,
        lambda x: torch.cat([x, x * 2], 0),
        lambda x: x.double().type_as(x).clamp(min=-ramp),
        write_through_a_view,
        write_under_a_view,
        assign,
    ]
    torch.manual_seed(0)
    model, x = Between().eval(), torch.randn(2, 7, 8)
    expected = [model(x, work) for work in works]

    def work(rank):
        parallel.enable_parallelism(model, ring_size=3)
        for index, work in enumerate(works):
            assert error(model(x, work), expected[index]) < 1e-5, index

    on_ranks(3, work)


@pytest.mark.parametrize(
    "name", ["hunyuan_image_to_video", "qwen_edit", "wan_per_token_timesteps", "flux_equal_lengths"]
)
@torch.no_grad()
@pytest.mark.slow
def test_bfloat16_is_split_as_float32_is(name):
    """Its rounding must neither fail a right split nor hide a wrong one."""
    model, inputs = cases.CASES[name]()

    def splits(dtype):
        parallel.enable_parallelism(model.to(dtype))
        model(**trees.map_tensors(lambda _, x: x.to(dtype) if x.is_floating_point() else x, inputs))
        plans = hooks.attached(model, hooks.HookOrder.PARALLEL).ours.plans.values()
        return {str((plan.inputs, plan.outputs, [each[:2] for each in plan.attentions])) for plan in plans}

    for exact, rounded in on_ranks(2, lambda rank: (splits(torch.float32), splits(torch.bfloat16))):
        assert exact and exact == rounded


@torch.no_grad()
def test_a_kernel_that_reads_into_the_next_token_is_not_taken_for_mixing():
    """On a CPU with AMX, a bfloat16 product of an odd width passes one token's NaN on to the token before it."""
    model, x = cases.Stack().eval(), torch.randn(1, 33, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    for block in model.blocks:
        block.ff = diffusers.models.attention.FeedForward(8, inner_dim=33)
        block.ff.net[2] = nn.Sequential(nn.Linear(33, 80), nn.Linear(80, 8))
    expected = model.bfloat16()(x)

    def work(rank):
        assert error(parallel.enable_parallelism(model)(x), expected) < 5e-2
        assert torch.backends.mkldnn.enabled

    on_ranks(2, work)


def lora():
    model, inputs = cases.CASES["flux"]()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"], init_lora_weights=False))
    return model, inputs | {"joint_attention_kwargs": {"scale": 0.5}}


def flux_ip_adapter():  # a second attention in the same module, to keys that every rank has
    model, inputs = cases.CASES["flux"]()
    for block in model.transformer_blocks:
        block.attn.set_processor(transformer_flux.FluxIPAdapterAttnProcessor(32, 8, (4,), 1.0))
    return model, inputs | {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(1, 1, 7, 8)]}}


def sd3_ip_adapter():  # ... and to keys that join the image's to the adapter's
    model, inputs = cases.CASES["sd3"]()
    for block in model.transformer_blocks:
        block.attn.set_processor(processors.SD3IPAdapterJointAttnProcessor2_0(32, 8, 32 // block.attn.heads, 16))
    extra = {"ip_hidden_states": torch.randn(2, 4, 8), "temb": torch.randn(2, 16)}
    return model, inputs | {"joint_attention_kwargs": extra}


def perturbed_attention():
    model, inputs = cases.CASES["pixart"]()
    model.transformer_blocks[1].attn1.set_processor(processors.PAGIdentitySelfAttnProcessor2_0())
    return model, inputs


def skipped_layers():
    model, inputs = cases.CASES["sd3"]()
    return model, inputs | {"skip_layers": [0, 2]}


def space_and_time_in_turn():
    model, inputs = cases.built("LatteTransformer3DModel", video_length=5)
    batch, channels, _, *area = inputs["hidden_states"].shape
    return model, inputs | {"hidden_states": torch.randn(batch, channels, 5, *area)}


@pytest.mark.parametrize(
    "make", [lora, flux_ip_adapter, sd3_ip_adapter, perturbed_attention, skipped_layers, space_and_time_in_turn]
)
@torch.no_grad()
@pytest.mark.slow
def test_add_ons(make):
    model, inputs = make()
    expected = model(**inputs)
    assert max(on_ranks(2, lambda rank: error(parallel.enable_parallelism(model)(**inputs), expected))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
@pytest.mark.slow
def test_experts_that_pick_their_tokens_are_refused(dtype):
    moe = {"moe_enabled": True, "dense_moe_strategy": "all_moe", "num_experts": 4, "moe_intermediate_dim": 16}
    model, inputs = cases.built("NucleusMoEImageTransformer2DModel", **moe, capacity_factors=1.0)
    for name, weight in model.to(dtype).named_parameters():
        if "experts" in name:  # diffusers leaves them uninitialised
            weight.normal_(std=0.05)
    inputs = trees.map_tensors(lambda _, x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def work(rank):
        with pytest.raises(ValueError, match="lets its tokens compete"):
            parallel.enable_parallelism(model)(**inputs)

    on_ranks(2, work)
