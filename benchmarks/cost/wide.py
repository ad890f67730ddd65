"""FLUX.1-dev and Wan at their real width, with random weights, and the ingredients put on them by hand.

It is also imported in cache-dit's environment, so it uses nothing of ours.
"""

import copy
import functools
import itertools
import time

import diffusers
import torch

CUDA = torch.cuda.is_available()
STEPS = {"flux": 28, "wan": 50}
REAL_DEPTH = {"flux": 57, "wan": 30}
clock = time.perf_counter


def now():
    if CUDA:
        torch.cuda.synchronize()
    return clock()


def model(name, size, share_memory=not CUDA):
    """`size` is "full" (FLUX.1-dev, Wan 14B), "shallow" (three blocks of FLUX.1-dev or Wan 1.3B) or "tiny"."""
    with torch.device("meta"):
        if name == "flux":
            config = {} if size == "full" else {"num_layers": 1, "num_single_layers": 2}
            config |= {"num_attention_heads": 1} if size == "tiny" else {}
            net = diffusers.FluxTransformer2DModel(guidance_embeds=True, **config)
        else:
            config = {} if size == "full" else {"num_layers": 3, "num_attention_heads": 12, "ffn_dim": 8960}
            config |= {"num_attention_heads": 1, "ffn_dim": 256} if size == "tiny" else {}
            net = diffusers.WanTransformer3DModel(**config)
    like = {"device": "cuda", "dtype": torch.bfloat16} if CUDA else {}
    torch.manual_seed(0)
    large = {}  # far larger than any CPU's cache, so that layers of one shape can share memory at no gain in speed
    state = {}
    for key, weight in net.state_dict().items():
        if weight.shape not in large:
            state[key] = torch.empty(weight.shape, **like).normal_(std=0.01)
            state[key] += weight.ndim == 1 and "norm" in key and key.endswith("weight")
            large |= {weight.shape: state[key]} if weight.numel() > 2**24 and share_memory else {}
        state.setdefault(key, large.get(weight.shape))
    net.load_state_dict(state, assign=True)
    for part in net.modules():  # Wan's rotary tables
        for key, buffer in part.named_buffers(recurse=False):
            setattr(part, key, torch.empty_like(buffer, device=like.get("device", "cpu")).uniform_(-1, 1))
    return net.eval().requires_grad_(False)


def twin(net):
    """Another model, which shares the weights until it is quantised."""
    return copy.deepcopy(net, {id(w): torch.nn.Parameter(w.detach(), False) for w in net.parameters()})


def pipeline(net, size):
    """The stock pipeline, and a function that calls it. It has no encoders and no VAE, so a call is the loop."""
    noise, full = functools.partial(torch.randn, device=net.device, dtype=net.dtype), size == "full"
    call = {"prompt_embeds": noise(1, 512 if full else 16, 4096), "output_type": "latent"}
    if isinstance(net, diffusers.FluxTransformer2DModel):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        pipe, steps = diffusers.FluxPipeline(scheduler, None, None, None, None, None, net), STEPS["flux"]
        call |= {"pooled_prompt_embeds": noise(1, 768)} | dict.fromkeys(("height", "width"), 1024 if full else 96)
    else:
        scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        pipe, steps = diffusers.WanPipeline(None, None, None, scheduler=scheduler, transformer=net), STEPS["wan"]
        call |= {"negative_prompt_embeds": noise(call["prompt_embeds"].shape), "num_frames": 81 if full else 5}
        call |= {"height": 480, "width": 832} if full else {"height": 64, "width": 64}
    pipe.set_progress_bar_config(disable=True)
    return pipe, functools.partial(pipe, **call, num_inference_steps=steps)


def by_hand(net, quant_type, backend):
    """torchao's default config on the blocks' linear layers but the modulation, and diffusers' regional compilation."""
    if quant_type:
        import torchao.quantization as ao

        config = {
            "float8_per_row": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
            "int8_per_row": ao.Int8DynamicActivationInt8WeightConfig,
            "int8_weight_only": ao.Int8WeightOnlyConfig,
        }[quant_type]()
        ao.quantize_(
            net, config, lambda m, name: type(m) is torch.nn.Linear and "blocks" in name and "norm" not in name
        )
    net.compile_repeated_blocks(backend=backend)
    return net


def seconds(generate, **call):
    start = now()
    generate(**call)
    return now() - start


def step_seconds(generate, steps):
    """The time of each step but the first."""
    ends = []
    watch = {"callback_on_step_end": lambda *_: ends.append(now()) or {}, "callback_on_step_end_tensor_inputs": []}
    generate(num_inference_steps=steps, **watch)
    return [end - start for start, end in itertools.pairwise(ends)]
