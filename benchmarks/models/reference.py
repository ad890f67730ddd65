"""Load the trained reference pipelines, run them, and score a run against the uncached one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent / "weights"
FLUX = Path(__file__).parents[2] / "cache_dit" / "cli" / "demo_pipeline"
PROMPTS = json.loads((HERE / "prompts.json").read_text())
STEPS = {"flux": 28, "wan": 50, "pixart": 20}  # each pipeline's own default


def load(name: str) -> diffusers.DiffusionPipeline:
    """A stock diffusers pipeline without text encoders: `generate` passes embeddings."""
    weights = (FLUX if name == "flux" else HERE / name) / "transformer"
    no_text = {"text_encoder": None, "tokenizer": None}
    if name == "flux":
        pipe = diffusers.FluxPipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), load_vae(), text_encoder_2=None, tokenizer_2=None,
            transformer=diffusers.FluxTransformer2DModel.from_pretrained(weights), **no_text)  # fmt: skip
    elif name == "wan":
        scheduler = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)  # fmt: skip
        transformer = diffusers.WanTransformer3DModel.from_pretrained(weights)
        pipe = diffusers.WanPipeline(vae=None, scheduler=scheduler, transformer=transformer, **no_text)
    else:
        pipe = diffusers.PixArtSigmaPipeline(
            vae=load_vae(), scheduler=diffusers.DPMSolverMultistepScheduler(),
            transformer=diffusers.PixArtTransformer2DModel.from_pretrained(weights), **no_text)  # fmt: skip
    pipe.set_progress_bar_config(disable=True)
    return pipe


def load_vae() -> diffusers.AutoencoderKL:
    return diffusers.AutoencoderKL.from_pretrained(FLUX / "vae")


def embeddings(seed: int, batch: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Tokens and pooled vectors of `batch` prompts drawn by `seed`, then those of the empty prompt."""
    table = load_file(HERE / "prompts.safetensors", device=str(device))
    rows = torch.randint(len(PROMPTS) - 1, (batch,), generator=torch.Generator().manual_seed(seed))
    empty = torch.full_like(rows, -1)
    return table["tokens"][rows], table["pooled"][rows], table["tokens"][empty], table["pooled"][empty]


def arguments(
    pipe: diffusers.DiffusionPipeline, seed: int, steps: int, batch: int = 1, guidance: float = 3.0
) -> dict[str, object]:
    """The keywords of a call, but for its generator. With a `seed` they are a request of `compare` and `tune`."""
    drawn = embeddings(seed, batch, pipe.transformer.device)
    tokens, pooled, no_tokens, no_pooled = (t.to(pipe.transformer.dtype) for t in drawn)
    call = {"prompt_embeds": tokens, "num_inference_steps": steps}
    guided = {"negative_prompt_embeds": no_tokens, "guidance_scale": guidance}
    if isinstance(pipe, getattr(diffusers, "WanPipeline", ())):  # trained on pixels: its "latents" are the video
        return call | guided | {"height": 160, "width": 160, "num_frames": 9, "output_type": "latent"}
    call |= {"height": 32, "width": 32, "output_type": "pt"}
    if isinstance(pipe, diffusers.FluxPipeline):
        return call | {"pooled_prompt_embeds": pooled}
    if isinstance(pipe, diffusers.PixArtSigmaPipeline):
        mask = torch.ones_like(tokens[..., 0])
        call |= {"prompt_attention_mask": mask, "negative_prompt_attention_mask": mask, "use_resolution_binning": False}
    else:
        call |= {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": no_pooled}
    return call | guided | {"negative_prompt": None}


def generate(
    pipe: diffusers.DiffusionPipeline, seed: int, steps: int, batch: int = 1, guidance: float = 3.0
) -> torch.Tensor:
    """Images (batch, 3, 32, 32), or for Wan videos (batch, 3, 3, 20, 20), in [0, 1]."""
    call = arguments(pipe, seed, steps, batch, guidance)
    made = pipe(**call, generator=torch.Generator().manual_seed(seed))[0]
    return (made / 2 + 0.5).clamp(0, 1) if call["output_type"] == "latent" else made


def psnr(a: torch.Tensor, b: torch.Tensor) -> float:
    """Mean over the batch of each sample's PSNR, in floating point; identical samples count as 60 dB."""
    error = (a.double() - b.double()).square().flatten(1).mean(1)
    return (-10 * error.clamp(min=1e-6).log10()).mean().item()


@contextmanager
def work_meter(transformer: torch.nn.Module) -> Iterator[list[float]]:
    """Yields `[work]`: how many whole passes over the blocks really ran, seen from their query projections.

    The first block is free. It is 8-10% of these shallow models but 2% of FLUX.1, and charging for
    it would be unfair to the methods that probe with it.
    """
    blocks = [b for stack in transformer.children() if isinstance(stack, torch.nn.ModuleList) for b in stack]
    work = [0.0]

    def count(*_: object) -> None:
        work[0] += 1 / (len(blocks) - 1)

    queries = [next(m for n, m in block.named_modules() if n.endswith("to_q")) for block in blocks[1:]]
    handles = [query.register_forward_hook(count) for query in queries]
    try:
        yield work
    finally:
        for handle in handles:
            handle.remove()
