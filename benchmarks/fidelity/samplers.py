"""`wrap_sampler` at 2x and 30 steps on k-diffusion's samplers, beside 15 plain steps.

pip install --no-deps k-diffusion torchsde torchdiffeq trampoline
python -m benchmarks.fidelity.samplers [--dtype bfloat16]
"""

import argparse

import torch

import cache_dit
from benchmarks.models import k_samplers, reference

DETERMINISTIC = ["euler", "dpmpp_2m", "lms", "heun", "dpm_2"]
STOCHASTIC = ["euler_ancestral", "dpm_2_ancestral", "dpmpp_2s_ancestral", "dpmpp_sde", "dpmpp_2m_sde", "dpmpp_3m_sde"]


def measure(model, name, steps=30):
    """The PSNR of the wrapped sampler, and of half the steps."""
    sampler = getattr(k_samplers.sampling(), f"sample_{name}")
    exact = model.sample(sampler, steps)
    results = model.sample(cache_dit.wrap_sampler(sampler, 2), steps), model.sample(sampler, steps // 2)
    return [reference.psnr(exact, result) for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=DETERMINISTIC + STOCHASTIC)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    models = [k_samplers.Denoiser(name, dtype=getattr(torch, args.dtype)) for name in ("pixart", "wan")]
    print("| Sampler | pixart, Karras sigmas | wan, flow sigmas |\n|---|---|---|")
    for name in args.names:
        cells = (f"{ours:.1f} ({ours - fewer:+.1f})" for ours, fewer in (measure(model, name) for model in models))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
