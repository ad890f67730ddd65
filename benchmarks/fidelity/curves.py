"""Fidelity against speed, for us and the peers: a table, curves.png and results.json.

python -m benchmarks.fidelity.curves --peer /path/to/cache-dit-env/bin/python [MODEL ...]

The picture leads with the enlarged models if `benchmarks.fidelity.stand_ins` has been run before.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.fidelity import sweep
from benchmarks.models import reference
from cache_dit.cli import arguments, loading
from cache_dit.cli.errors import CommandError
from cache_dit.tuning import runner

MARKS = (2, 3, 4)
PROMPTS = ["a lighthouse in a storm", "a portrait of an old sailor", "a street market at night", "a fox in the snow"]
STYLES = {  # legend, colour, line
    "calibrated": ("calibrated plan", "#08306b", "o-"),
    "dial": ("the dial", "#2b8cde", "o-"),
    "dbcache": ("our DBCache", "#2b8cde", ":"),
    "layer-cache": ("our layer cache (attention)", "#08306b", ":"),
    "cache-dit": ("cache-dit", "#d95f02", ".--"),
    "first-block": ("diffusers first-block", "#1b9e77", ".--"),
    "taylorseer": ("diffusers TaylorSeer", "#984ea3", ".--"),
    "seacache": ("diffusers SeaCache", "#b8960b", ".--"),
    "fewer-steps": ("fewer steps", "#666666", ".--"),
}
LINES = STYLES | {"published": ("published schedules", "#c2185b", ".--")}
STAND_INS = {
    "flux": "Enlarged to FLUX.1's latent",
    "wan": "Enlarged to a video latent",
    "mixture": "Enlarged, held out",
}
AXES = {"work": "times less work", "time": "times faster, wall-clock"}


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="*", default=list(reference.STEPS), help="flux, wan, pixart, hub name, folder")
    add("--peer", metavar="PYTHON", help="the interpreter of an environment that has vipshop's cache-dit")
    add("--methods", nargs="*", choices=list(STYLES), default=list(STYLES), help="the rest keep their saved results")
    add("--pipeline", metavar="CLASS", default="DiffusionPipeline", help="of a hub model or folder")
    add("--prompts", metavar="FILE", type=arguments._prompts, default=PROMPTS, help="for a hub model or folder")
    add("--set", metavar="KEY=VALUE", type=arguments._setting, nargs="+", default=[], help="arguments of its call")
    add("--steps", type=arguments._number(int, 1), help="default: the pipeline's own")
    add("--samples", type=arguments._number(int, 1), default=12)
    add("--seed", type=arguments._number(int, 0), default=0)
    add("--device")
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--axis", choices=list(AXES), default="work", help="of the picture; the time is too noisy on tiny models")
    add("--out", type=Path, default="build/curves")
    return parser.parse_args()


def run(python, job):
    """Each setting's point, from a process of its own."""
    command = [python, sweep.__file__, json.dumps(job)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        lines = (line for line in process.stdout if line.startswith('{"method"'))  # cache-dit logs there too
        points = [json.loads(line) for line in tqdm(lines, desc=job["model"], unit=" settings")]
    if process.returncode:
        raise CommandError(f"the sweep of {job['model']} failed under {python}")
    return points


def frontier(points, axis):
    """The points that no other beats in both speed and fidelity, slowest first."""
    kept = []
    for point in sorted(points, key=lambda point: (-round(point[axis], 6), -point["psnr"])):
        if point["work"] > 1.05 and (not kept or point["psnr"] > kept[-1]["psnr"]):
            kept.append(point)
    return kept[::-1]


def psnr_at(points, speedup):
    """The dial's own result at that setting. Others get their best in hindsight, interpolated in log speed-up."""
    if points and points[0]["method"] in ("dial", "calibrated"):
        return next(point["psnr"] for point in points if point["setting"] == speedup)
    best = frontier(points, "work")
    if not best or speedup > best[-1]["work"] + 1e-6:
        return math.nan
    return float(np.interp(math.log(speedup), [math.log(p["work"]) for p in best], [p["psnr"] for p in best]))


def table(results):
    def row(name, cells, form):
        texts = (" / ".join("-" if math.isnan(value) else format(value, form) for value in cell) for cell in cells)
        return f"| {name} | {' | '.join(texts)} |"

    found = {
        method: np.array([[psnr_at(r["points"].get(method, []), mark) for mark in MARKS] for r in results.values()])
        for method in STYLES
    }
    best = np.fmax.reduce([found[method] for method in sweep.PEERS])
    lines = [f"| PSNR at 2x / 3x / 4x | {' | '.join(results)} |", "|---" * (len(results) + 1) + "|"]
    lines += [row(STYLES[method][0], cells, ".1f") for method, cells in found.items() if not np.isnan(cells).all()]
    lines.append(row("best peer", best, ".1f"))
    lines += [row(f"lead of {STYLES[method][0]}", found[method] - best, "+.1f") for method in ("dial", "calibrated")]
    return "\n".join(lines)


def stand_in_panels(path):
    """From the figures that `stand_ins` saved, if any: a title and each method's curve, for each panel."""
    rows = json.loads(path.read_bytes()) if path.exists() else []
    for name, title in STAND_INS.items():
        # One case at each speed-up: the first listed.
        cases = {round(row["steps"] / row["count"]): row for row in reversed(rows) if row["model"] == name}
        if cases := [cases[speedup] for speedup in sorted(cases)]:
            curves = {m: [(row["steps"] / row["count"], row[m]) for row in cases if m in row] for m in LINES}
            yield f"{title}\n(a tiny network in a full-size latent)", curves


def model_panels(results, axis):
    for model, result in results.items():
        curves = {m: [(p[axis], p["psnr"]) for p in frontier(points, axis)] for m, points in result["points"].items()}
        yield (f"{model}, a tiny trained pipeline" if model in reference.STEPS else model), curves


def draw(rows, label, path):
    figure, lines = Figure(figsize=(max(8, 4 * max(map(len, rows))), 0.8 + 3.3 * len(rows)), layout="constrained"), {}
    for part, panels in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
        for plot, (title, curves) in zip(part.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            plot.set_title(title, parse_math=False, fontsize=10)
            for method, (name, colour, line) in LINES.items():
                if curves.get(method):
                    width = 2.5 if "o" in line else 1.3
                    (lines[name],) = plot.plot(*np.transpose(curves[method]), line, color=colour, linewidth=width)
            plot.set(xscale="log", xlim=(1, 5.4), xlabel=label, ylabel="PSNR against uncached, dB")
            plot.set_xticks([1, 1.5, 2, 3, 4, 5], ["1x", "1.5x", "2x", "3x", "4x", "5x"])
            plot.minorticks_off()
            plot.grid(alpha=0.25)
    names = [name for name, _, _ in LINES.values() if name in lines]
    figure.legend([lines[name] for name in names], names, loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def main():
    args = parse()
    device = loading.choose_device(args.device)
    dtype = str(loading.choose_dtype(device, args.dtype)).removeprefix("torch.")
    args.out.mkdir(parents=True, exist_ok=True)
    saved = args.out / "results.json"
    results = json.loads(saved.read_bytes()) if saved.exists() else {}
    if "cache-dit" in args.methods and not args.peer:
        print("Leaving out cache-dit: --peer does not name its environment.", file=sys.stderr)
    for model in args.models:
        job = {name: getattr(args, name) for name in ("pipeline", "prompts", "steps", "samples", "seed")}
        job |= {"model": model, "set": dict(args.set), "device": str(device), "dtype": dtype}
        if results.get(model, {}).get("job") != json.loads(json.dumps(job)):
            results[model] = {"job": job, "points": {}}
        results[model] |= {"hardware": runner.device_name(device), "versions": runner.versions("torch", "diffusers")}
        for python, theirs in ((sys.executable, False), (args.peer, True)):
            if python and (methods := [method for method in args.methods if (method == "cache-dit") == theirs]):
                points = run(python, job | {"methods": methods})
                results[model]["points"] |= {m: [p for p in points if p["method"] == m] for m in methods}
                saved.write_text(json.dumps(results, indent=1))
    shown = {model: results[model] for model in args.models}
    stand_ins = list(stand_in_panels(args.out / "stand_ins.json")) if args.axis == "work" else []
    draw(
        list(filter(None, [stand_ins, list(model_panels(shown, args.axis))])), AXES[args.axis], args.out / "curves.png"
    )
    print(table(shown))


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))
