"""The ComfyUI node at 28 steps in a real server, beside fewer steps with as many calls.

COMFYUI_PATH=... python -m benchmarks.fidelity.comfyui [VARIANT or SAMPLER ...] [--speedup 3] [--models flux wan]
"""

import argparse

from benchmarks.models import comfyui

SAMPLERS = ["dpmpp_2m", "uni_pc", "euler_ancestral"]


def measure(server, workflow, speedup):
    """The node's PSNR and calls, and the PSNR of that many plain steps."""
    uncached, ours = (server.run(workflow.sampled(28, speed)) for speed in (None, speedup))
    calls = ours.calls - workflow.setup_calls
    return ours.psnr(uncached), calls, server.run(workflow.sampled(calls)).psnr(uncached)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*comfyui.Workflow.VARIANTS, *SAMPLERS])
    parser.add_argument("--models", nargs="+", default=["flux", "pixart", "wan"])
    parser.add_argument("--speedup", type=float, default=2.0)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with comfyui.serve() as server:
        print("ComfyUI", server.request("/system_stats")["system"]["comfyui_version"])
        print(f"| Workflow | {' | '.join(args.models)} |\n|---|{'---|' * len(args.models)}")
        for row in args.rows:
            choice = {"variant" if row in comfyui.Workflow.VARIANTS else "sampler_name": row}
            workflows = (comfyui.Workflow(name, batch=args.batch, seed=args.seed, **choice) for name in args.models)
            scores = (measure(server, workflow, args.speedup) for workflow in workflows)
            cells = (f"{ours:.1f} ({ours - fewer:+.1f}), {calls}" for ours, calls, fewer in scores)
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
