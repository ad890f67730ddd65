"""Zoo models with awkward inputs: token counts that do not divide, padded prompts, per-token timesteps, residuals."""

import inspect

import diffusers
import pytest
import torch
from torch import randn

from benchmarks.models import zoo
from cache_dit import hooks

CASES = {}


def built(name, **config):
    """Three blocks to a list: a first, a middle and a last."""
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    entry, known = (zoo.MODELS | zoo.BEYOND)[name], inspect.signature(getattr(diffusers, name)).parameters
    if missing := config.keys() - known.keys():
        pytest.skip(f"this diffusers' {name} has no {missing}")
    stock = {key: 3 if key.endswith("layers") and value == 4 else value for key, value in entry["config"].items()}
    return zoo.build(name, entry | {"config": {key: value for key, value in stock.items() if key in known} | config})


def case(name, **config):
    def register(inputs):
        def make():
            model, stock = built(name, **config)
            given = inputs()
            if missing := given.keys() - inspect.signature(model.forward).parameters.keys():
                pytest.skip(f"this diffusers' {name} takes no {missing}")
            return model, stock | given | {"return_dict": False}

        CASES[inputs.__name__] = make
        return inputs

    return register


def gathers(model):
    """How often a parallel model has needed all the tokens of a sharded tensor."""
    return hooks.attached(model, hooks.HookOrder.PARALLEL).group.gathers


def padded(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


@case("FluxTransformer2DModel")
def flux(image=13, text=7):
    batch = (1,) if diffusers.__version__.startswith("0.30") else ()
    return {
        "hidden_states": randn(1, image, 4),
        "encoder_hidden_states": randn(1, text, 32),
        "img_ids": randn(*batch, image, 3),
        "txt_ids": randn(*batch, text, 3),
    }


@case("FluxTransformer2DModel")
def flux_equal_lengths():
    return flux(9, 9)


@case("FluxTransformer2DModel")
def flux_fewer_text_tokens_than_ranks():
    return flux(13, 1)


@case("FluxTransformer2DModel")
def flux_controlnet():
    residuals = ("controlnet_block_samples", "controlnet_single_block_samples")
    return flux() | {name: [randn(1, 13, 32) for _ in range(3)] for name in residuals}


@case("FluxTransformer2DModel")
def flux_regional_mask():
    return flux() | {
        "joint_attention_kwargs": {"attention_mask": (randn(20, 20) > 0) | torch.eye(20, dtype=torch.bool)}
    }


@case("Flux2Transformer2DModel")
def flux2():
    ids = {"img_ids": torch.randint(9, (1, 13, 4)), "txt_ids": torch.randint(9, (1, 7, 4))}
    return ids | {"hidden_states": randn(1, 13, 4), "encoder_hidden_states": randn(1, 7, 32)}


@case("WanTransformer3DModel")
def wan():
    return {"hidden_states": randn(1, 4, 1, 10, 10)}


@case("WanTransformer3DModel")
def wan_text_as_long_as_video():
    return wan() | {"encoder_hidden_states": randn(1, 25, 16)}


@case("WanTransformer3DModel", image_dim=8, added_kv_proj_dim=24)
def wan_image_to_video():  # diffusers 12536: a context of 257 + 512 tokens
    return wan() | {"encoder_hidden_states": randn(1, 512, 16), "encoder_hidden_states_image": randn(1, 257, 8)}


@case("WanTransformer3DModel")
def wan_per_token_timesteps():
    return wan() | {"timestep": torch.randint(1000, (1, 25))}


@case("QwenImageTransformer2DModel")
def qwen_padded_batch():  # diffusers 12988, 13277 and 13756
    lengths = "txt_seq_lens" in inspect.signature(diffusers.QwenImageTransformer2DModel.forward).parameters
    return {
        "hidden_states": randn(2, 35, 16),
        "encoder_hidden_states": randn(2, 5, 16),
        "encoder_hidden_states_mask": padded(5, 2).long(),
        "timestep": torch.rand(2),
        "img_shapes": [(1, 5, 7)] * 2,
    } | ({"txt_seq_lens": [5, 2]} if lengths else {})


@case("QwenImageTransformer2DModel", zero_cond_t=True)
def qwen_edit():
    return qwen_padded_batch() | {"img_shapes": [[(1, 5, 4), (1, 5, 3)]] * 2}


@case("ZImageTransformer2DModel", dim=240, n_heads=30, n_kv_heads=30, axes_dims=[4, 2, 2])
def z_image_30_heads():  # cache-dit 546
    return {
        "x": [randn(16, 1, 8, 8), randn(16, 1, 12, 12)],
        "cap_feats": [randn(5, 16), randn(40, 16)],
        "t": torch.rand(2),
    }


@case("SD3Transformer2DModel")
def sd3():  # sglang 33353
    return {"hidden_states": randn(2, 4, 5, 5), "encoder_hidden_states": randn(2, 7, 32)}


@case("SD3Transformer2DModel", dual_attention_layers=(0,), qk_norm="rms_norm")
def sd35_controlnet():
    return sd3() | {"block_controlnet_hidden_states": [randn(2, 25, 32) for _ in range(3)]}


@case("PixArtTransformer2DModel")
def pixart():
    return {"hidden_states": randn(4, 4, 10, 10), "encoder_attention_mask": padded(8, 1, 3, 5).float()}


@case("HunyuanVideoTransformer3DModel")
def hunyuan_video():
    return {"hidden_states": randn(1, 4, 2, 5, 5), "encoder_attention_mask": padded(2, 12)[:1].float()}


@case("HunyuanVideoTransformer3DModel", image_condition_type="token_replace")
def hunyuan_image_to_video():
    return hunyuan_video()


@case("CogVideoXTransformer3DModel")
def cogvideox():
    return {}


@case("CogVideoXTransformer3DModel", use_rotary_positional_embeddings=True)
def cogvideox_rotary():
    return {"image_rotary_emb": (randn(16, 8), randn(16, 8))}


@case("LTXVideoTransformer3DModel")
def ltx_video():
    sizes = {"num_frames": 1, "height": 5, "width": 5, "timestep": torch.randint(1000, (2, 25))}
    return sizes | {"hidden_states": randn(2, 25, 4), "encoder_attention_mask": padded(16, 3)}


class Stack(torch.nn.Module):
    """Three of diffusers' plainest blocks, on tokens of 8 features."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(diffusers.models.attention.BasicTransformerBlock(8, 2, 4) for _ in range(3))
        self.norm = torch.nn.LayerNorm(8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.norm(x)
