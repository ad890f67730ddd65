"""diffusers' own pipelines, each with one request. They have trained weights where a reference model fits."""

import copy
import inspect
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from benchmarks.models import reference, zoo
from tests.support.cases import load

SCENES = {}
NO_BLOCK_CACHE = {"stable_diffusion", "stable_diffusion_xl"}  # a UNet has no stack of like blocks


@dataclass
class Scene:
    pipe: object
    request: dict = field(default_factory=dict)

    def __call__(self, seed=0, **changes):
        request = {"num_inference_steps": 16, "generator": torch.Generator().manual_seed(seed)} | self.request | changes
        torch.manual_seed(seed)  # some pipelines draw without their generator
        if "output" in request:  # a modular pipeline
            return self.pipe(**request)
        result = self.pipe(**{"output_type": "latent", "return_dict": False} | request)[0]
        return result[-1] if isinstance(result, list) else result  # FramePack gives one for each section

    def given(self, **changes):
        return Scene(self.pipe, self.request | changes)

    def into(self, name, **parts):
        """The same request and models, in another class of pipeline."""
        return Scene(assemble(name, **self.pipe.components | parts), self.request)

    def sampled_by(self, name, **config):
        self.pipe.scheduler = need(name)(**config)
        return self


def scene(build):
    SCENES[build.__name__] = build
    return build


def need(name):
    return getattr(diffusers, name, None) or pytest.skip(f"this diffusers has no {name}")


def assemble(name, **parts):
    """A pipeline with None for any part that is not given, such as its text encoders."""
    slots = list(inspect.signature(need(name).__init__).parameters.values())[1:]
    pipe = need(name)(**{s.name: parts.get(s.name) for s in slots if s.name in parts or s.default is s.empty})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def untrained(name, **config):
    """Random weights make the output jump with the timestep, as no trained model's does. So they see its slow waves."""
    need(name)
    entry = (zoo.MODELS | zoo.BEYOND).get(name, {"config": {}})
    model, _ = zoo.build(name, {"config": entry["config"] | config, "inputs": {}})
    for part in model.modules():
        if type(part).__name__ in ("TimestepEmbedder", "TimestepEmbedding"):
            waves = next(part.parameters()).data.unflatten(1, (2, -1))  # cosines and sines, the fastest first
            waves[..., : waves.shape[-1] * 3 // 4] = 0
    return model


@cache
def prompts(seed=0):
    return reference.embeddings(seed, 1, torch.device("cpu"))


def flow(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, **config)


PICTURE = Image.linear_gradient("L").resize((32, 32)).convert("RGB")
MASK = Image.radial_gradient("L").resize((32, 32))
SIZE = {"height": 32, "width": 32}

# Flux


@scene
def flux():
    tokens, pooled, *_ = prompts()
    return Scene(load("flux"), {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled, **SIZE})


@scene
def flux_true_cfg():
    *_, tokens, pooled = prompts()
    return flux().given(true_cfg_scale=2.0, negative_prompt_embeds=tokens, negative_pooled_prompt_embeds=pooled)


@scene
def flux_img2img():
    return flux().into("FluxImg2ImgPipeline").given(image=PICTURE, strength=0.8, num_inference_steps=20)


@scene
def flux_inpaint():
    return flux_img2img().into("FluxInpaintPipeline").given(mask_image=MASK)


@scene
def flux_kontext():
    kontext = flux_inpaint().into("FluxKontextInpaintPipeline")
    return kontext.given(image_reference=PICTURE, max_area=32 * 32, _auto_resize=False)


@scene
def custom_sigmas():
    return flux().given(sigmas=[1 - (i / 16) ** 1.5 for i in range(16)], num_inference_steps=50)


@scene
def flux_controlnet():
    base = flux()
    config = {key: value for key, value in base.pipe.transformer.config.items() if not key.startswith(("_", "out"))}
    controlnet = untrained("FluxControlNetModel", **config | {"num_layers": 1, "num_single_layers": 1})
    request = {"control_image": PICTURE, "controlnet_conditioning_scale": 0.1}
    return base.into("FluxControlNetPipeline", controlnet=controlnet).given(**request)


@scene
def flux_ip_adapter():
    base = flux()
    model = base.pipe.transformer
    projection = {"proj.weight": noise(128, 8), "proj.bias": noise(128), "norm.weight": torch.ones(32)}
    layers = {
        f"{block}.to_{kind}_ip.{name}": 0.05 * noise(*shape, seed=block)
        for block in range(len(model.transformer_blocks))
        for kind in "kv"
        for name, shape in (("weight", (64, 32)), ("bias", (64,)))
    }
    model._load_ip_adapter_weights({"image_proj": projection | {"norm.bias": torch.zeros(32)}, "ip_adapter": layers})
    return base.given(ip_adapter_image_embeds=[noise(1, 1, 8)], negative_ip_adapter_image_embeds=[noise(1, 1, 8)])


@scene
def stochastic_flow():
    return (
        flux()
        .sampled_by("FlowMatchEulerDiscreteScheduler", shift=3.0, stochastic_sampling=True)
        .given(num_inference_steps=24)
    )


# Wan


@scene
def wan():
    tokens, _, empty, _ = prompts()
    request = {"prompt_embeds": tokens, "negative_prompt_embeds": empty, "guidance_scale": 3.0}
    return Scene(load("wan"), request | {"height": 96, "width": 96, "num_frames": 5})


@scene
def wan_unguided():
    return wan().given(guidance_scale=1.0)


def wan_2_2(boundary=0.8, **experts):
    base = wan()
    second = copy.deepcopy(base.pipe.transformer)
    second.proj_out.weight.data *= 0.9
    return base.into("WanPipeline", **{"transformer_2": second, "boundary_ratio": boundary} | experts)


@scene
def wan_two_experts():
    return wan_2_2().given(guidance_scale_2=2.0)


@scene
def wan_first_expert_only():
    return wan_2_2(boundary=0.0, transformer_2=None)


@scene
def wan_second_expert_only():
    return wan_2_2(boundary=1.0, transformer=None)


def wan_with(name, transformer, channels, **parts):
    torch.manual_seed(0)
    moments = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=channels, dim_mult=[1] * 4, num_res_blocks=1, **moments)
    return wan().into(name, transformer=transformer, vae=vae, **parts).given(**SIZE)


@scene
def wan_video_to_video():
    """The reference model has no VAE, so the video goes in as noisy latents."""
    video = wan()(seed=1, num_inference_steps=6, height=160, width=160, num_frames=9)
    base = wan_with("WanVideoToVideoPipeline", load("wan").transformer, 3).given(height=160, width=160)
    del base.request["num_frames"]
    return base.given(latents=0.08 * video + 0.92 * noise(*video.shape), strength=0.8, num_inference_steps=30)


@scene
def wan_vace():
    base = wan_with("WanVACEPipeline", untrained("WanVACETransformer3DModel", vace_in_channels=96), 16)
    return base.given(video=[PICTURE] * 5, mask=[MASK] * 5)


def image_encoder(family, **config):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    settings = getattr(transformers, f"{family}VisionConfig")(image_size=16, patch_size=8, **sizes, **config)
    return getattr(transformers, f"{family}VisionModel")(settings).eval()


@scene
def wan_animate():
    model = untrained("WanAnimateTransformer3DModel", text_dim=32, image_dim=8)
    processor = transformers.CLIPImageProcessor(size=16, crop_size=16)
    base = wan_with("WanAnimatePipeline", model, 4, image_encoder=image_encoder("CLIP"), image_processor=processor)
    del base.request["num_frames"]
    videos = {"pose_video": [PICTURE] * 9, "face_video": [PICTURE.resize((16, 16))] * 9, "segment_frame_length": 5}
    return base.given(image=PICTURE, **videos, guidance_scale=1.0)


# PixArt, which predicts noise


@scene
def dpm_solver():
    tokens, _, empty, _ = prompts()
    masks = dict.fromkeys(["prompt_attention_mask", "negative_prompt_attention_mask"], torch.ones(tokens.shape[:2]))
    request = {"prompt_embeds": tokens, "negative_prompt": None, "negative_prompt_embeds": empty, **masks}
    return Scene(load("pixart"), request | {"guidance_scale": 3.0, "use_resolution_binning": False, **SIZE})


@scene
def ddim():
    return dpm_solver().sampled_by("DDIMScheduler", clip_sample=False)


@scene
def heun():
    return dpm_solver().sampled_by("HeunDiscreteScheduler").given(num_inference_steps=12)


@scene
def euler_ancestral():
    return dpm_solver().sampled_by("EulerAncestralDiscreteScheduler")


@scene
def perturbed_attention():
    return dpm_solver().into("PixArtSigmaPAGPipeline", pag_applied_layers="blocks.4").given(pag_scale=1.0)


# Other families, untrained


@scene
def qwen_true_cfg():
    pipe = assemble("QwenImagePipeline", scheduler=flow(), transformer=untrained("QwenImageTransformer2DModel"))
    request = {"prompt_embeds": noise(1, 7, 16), "prompt_embeds_mask": torch.ones(1, 7), "true_cfg_scale": 3.0}
    negative = {"negative_prompt_embeds": noise(1, 4, 16, seed=1), "negative_prompt_embeds_mask": torch.ones(1, 4)}
    return Scene(pipe, request | negative | SIZE)


@scene
def sd3_skip_layers():
    if "skip_guidance_layers" not in inspect.signature(need("StableDiffusion3Pipeline").__call__).parameters:
        pytest.skip("this diffusers has no skip-layer guidance")
    pipe = assemble("StableDiffusion3Pipeline", scheduler=flow(), transformer=untrained("SD3Transformer2DModel"))
    request = {"prompt_embeds": noise(1, 5, 32), "pooled_prompt_embeds": noise(1, 64), "guidance_scale": 3.0}
    negative = {f"negative_{name}": -request[name] for name in ("prompt_embeds", "pooled_prompt_embeds")}
    return Scene(pipe, request | negative | SIZE | {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 0.5})


@scene
def z_image_truncated_guidance():
    pipe = assemble("ZImagePipeline", scheduler=flow(), transformer=untrained("ZImageTransformer2DModel"))
    request = {"prompt_embeds": [noise(5, 16)], "negative_prompt_embeds": [noise(3, 16, seed=1)]}
    return Scene(pipe, request | SIZE | {"guidance_scale": 2.0, "cfg_truncation": 0.25})


@scene
def lumina_truncated_guidance():
    pipe = assemble("Lumina2Pipeline", scheduler=flow(), transformer=untrained("Lumina2Transformer2DModel"))
    masks = dict.fromkeys(["prompt_attention_mask", "negative_prompt_attention_mask"], torch.ones(1, 5, dtype=bool))
    request = {"prompt_embeds": noise(1, 5, 32), "negative_prompt_embeds": noise(1, 5, 32, seed=1), **masks}
    return Scene(pipe, request | SIZE | {"cfg_trunc_ratio": 0.5})


@scene
def framepack():
    transformer = untrained("HunyuanVideoFramepackTransformer3DModel")
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    extractor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    parts = {"vae": vae, "image_encoder": image_encoder("Siglip"), "feature_extractor": extractor}
    pipe = assemble("HunyuanVideoFramepackPipeline", scheduler=flow(), transformer=transformer, **parts)
    text = {"prompt_embeds": noise(1, 5, 8), "pooled_prompt_embeds": noise(1, 8)}
    video = {"image": PICTURE, "num_frames": 9, "latent_window_size": 2, "prompt_attention_mask": torch.ones(1, 5)}
    transformer.register_to_config(guidance_embeds=True)
    return Scene(pipe, text | video | SIZE)


@scene
def flux2_kv_cache():
    transformer = untrained("Flux2Transformer2DModel", guidance_embeds=False)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "latent_channels": 1, "norm_num_groups": 2}
    vae = need("AutoencoderKLFlux2")(**blocks, **sizes).eval()
    pipe = assemble("Flux2KleinKVPipeline", scheduler=flow(), transformer=transformer, vae=vae)
    return Scene(pipe, {"prompt_embeds": noise(1, 5, 32), "image": PICTURE.resize((64, 64)), **SIZE})


@scene
def anyflow_kv_cache():
    transformer = untrained("AnyFlowFARTransformer3DModel", num_layers=2)
    pipe = assemble("AnyFlowFARPipeline", scheduler=need("FlowMapEulerDiscreteScheduler")(), transformer=transformer)
    text = noise(1, 5, transformer.config.text_dim)
    return Scene(pipe, {"prompt_embeds": text, "num_frames": 5, "chunk_partition": [1, 1], **SIZE})


# Modular pipelines


def modular(base, blocks, **parts):
    pipe = blocks.init_pipeline()
    pipe.update_components(transformer=base.pipe.transformer, scheduler=base.pipe.scheduler, **parts)
    pipe.set_progress_bar_config(disable=True)
    return Scene(pipe, base.request | {"output": "latents"})


@scene
def modular_flux():
    base = flux().given(height=128, width=128)
    return modular(base, need("FluxAutoBlocks")().sub_blocks["denoise"])


def modular_wan(guider):
    base = wan()
    del base.request["guidance_scale"]
    base.request["latents"] = noise(1, 3, 2, 12, 12)
    return modular(base, need("WanBlocks")().sub_blocks["denoise"], guider=guider)


@scene
def modular_guidance_window():
    return modular_wan(need("ClassifierFreeGuidance")(guidance_scale=3.0, start=0.2, stop=0.7))


@scene
def modular_zero_star():
    return modular_wan(need("ClassifierFreeZeroStarGuidance")(guidance_scale=3.0, zero_init_steps=2))


# Users' own


@scene
def subclass():
    class Refining(diffusers.FluxImg2ImgPipeline):
        def __call__(self, **request):
            (draft,) = super().__call__(**request | {"output_type": "pil"})
            return super().__call__(**request | {"image": draft})

    base = flux_img2img()
    pipe = Refining(**base.pipe.components)
    pipe.set_progress_bar_config(disable=True)
    return Scene(pipe, base.request)


class Homemade:
    """Not a DiffusionPipeline. `text` gives each step's prompt, and `move` stands for the scheduler's step."""

    def __init__(self):
        self.transformer, self.scheduler = load("wan").transformer, flow()

    @torch.no_grad()
    def __call__(self, num_inference_steps, generator, text=lambda step: prompts()[0], move=None, **_):
        latents = torch.randn(1, 3, 2, 12, 12, generator=generator)
        self.scheduler.set_timesteps(num_inference_steps)
        for step, t in enumerate(self.scheduler.timesteps):
            velocity = self.transformer(latents, t[None], text(step).clone()).sample
            latents = (move or self.scheduler.step)(velocity, t, latents)[0]
        return (latents,)


@scene
def custom_pipeline():
    return Scene(Homemade())


# UNets


def unet(name, scheduler, **config):
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "block_out_channels": (8, 16)}
    blocks |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "layers_per_block": 1, "norm_num_groups": 4}
    model = untrained("UNet2DConditionModel", **blocks, cross_attention_dim=32, attention_head_dim=2, **config)
    tokens, _, empty, _ = prompts()
    pipe = assemble(name, unet=model, scheduler=scheduler, vae=reference.load_vae(), requires_safety_checker=False)
    return Scene(pipe, {"prompt_embeds": tokens, "negative_prompt_embeds": empty, "height": 16, "width": 16})


BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


@scene
def stable_diffusion():
    return unet("StableDiffusionPipeline", diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS), sample_size=64)


@scene
def stable_diffusion_xl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "sample_size": 8}
    scheduler = diffusers.EulerDiscreteScheduler(**BETAS)
    base = unet("StableDiffusionXLPipeline", scheduler, **added, projection_class_embeddings_input_dim=56)
    _, pooled, _, empty = prompts()
    request = {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": empty}
    return base.given(**request, denoising_end=0.8, num_inference_steps=20)


# Loops of their own kind, untrained


@scene
def cogvideox_dynamic_guidance():
    transformer = untrained("CogVideoXTransformer3DModel", sample_width=4, sample_height=4, sample_frames=5)
    pipe = assemble("CogVideoXPipeline", scheduler=diffusers.CogVideoXDDIMScheduler(), transformer=transformer)
    request = {"prompt_embeds": noise(1, 8, 8), "negative_prompt_embeds": noise(1, 8, 8, seed=1), "num_frames": 5}
    return Scene(pipe, request | SIZE | {"use_dynamic_cfg": True, "guidance_scale": 2.0})


@scene
def modular_skip_layers():
    config = need("LayerSkipConfig")([4], fqn="blocks")
    return modular_wan(need("SkipLayerGuidance")(3.0, 1.0, 0.1, 0.6, skip_layer_config=config))


@scene
def ltx2_with_audio():
    """The audio has a copy of the scheduler. Only what comes before and after the loop is stood in for."""

    class Both(need("LTX2Pipeline")):
        def __call__(self, **request):
            return (torch.cat([part.flatten() for part in super().__call__(**request)]),)

    transformer = untrained("LTX2VideoTransformer3DModel", audio_in_channels=128, audio_out_channels=128)
    pipe = assemble("LTX2Pipeline", scheduler=flow(), transformer=transformer)
    moments = {"latents_mean": torch.zeros(1), "latents_std": torch.ones(1)}
    config = SimpleNamespace(mel_bins=64, latent_channels=8, scaling_factor=1, timestep_conditioning=False)
    vae = SimpleNamespace(config=config, **moments)
    vars(pipe).update(connectors=lambda text, mask, **_: (text, text, mask), vae=vae, audio_vae=vae)
    pipe.__class__ = Both
    masks = dict.fromkeys(["prompt_attention_mask", "negative_prompt_attention_mask"], torch.ones(1, 5))
    request = {"prompt_embeds": noise(1, 5, 16), "negative_prompt_embeds": noise(1, 5, 16, seed=1), **masks}
    if "spatio_temporal_guidance_blocks" in inspect.signature(need("LTX2Pipeline").__call__).parameters:
        request["spatio_temporal_guidance_blocks"] = [1]
    return Scene(pipe, request | {"height": 64, "width": 64, "num_frames": 9})


@scene
def cosmos():
    """It steps its scheduler twice at each timestep, and applies its guidance in between."""
    transformer = untrained("CosmosTransformer3DModel")
    checker = torch.nn.Identity()  # it would check only prompts and decoded videos
    checker.device, checker.dtype = transformer.device, transformer.dtype
    scheduler = diffusers.EDMEulerScheduler(final_sigmas_type="sigma_min")
    pipe = assemble("CosmosTextToWorldPipeline", transformer=transformer, scheduler=scheduler, safety_checker=checker)
    text = noise(1, 5, transformer.config.text_embed_dim)
    size = {"height": 32, "width": 32, "num_frames": 9}
    return Scene(pipe, {"prompt_embeds": text, "negative_prompt_embeds": -text, "guidance_scale": 3.0, **size})


def diffusion_forcing():
    transformer = untrained("SkyReelsV2Transformer3DModel")
    base = wan_with("SkyReelsV2DiffusionForcingPipeline", transformer, transformer.config.in_channels)
    text = noise(1, 5, transformer.config.text_dim)
    return base.given(
        prompt=None, prompt_embeds=text, negative_prompt_embeds=-text, base_num_frames=5, num_inference_steps=8
    )
