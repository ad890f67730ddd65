"""Run random configurations through this package and through cache-dit 1.5.3, and compare what they skip and return.

    python -m venv ../old && ../old/bin/pip install cache-dit==1.5.3 diffusers==0.43.0 transformers accelerate
    python benchmarks/compatibility/differential.py --old ../old/bin/python

Both environments need the same torch and diffusers. The configurations steer clear of the faults that
docs/migrating.md lists; tests/legacy/test_faults.py covers those. Exits with 1 if anything differs.
"""

import argparse
import collections
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-5
HINT = "force_refresh_step_hint"

# For each model: its shortest stack, the calls a step that cache-dit expects, and whether its DBPrune runs there.
MODELS = {
    "flux": (12, 1, True),
    "wan": (10, 2, True),
    "pixart": (10, 1, False),
    "AllegroTransformer3DModel": (4, 1, True),
    "AuraFlowTransformer2DModel": (3, 1, False),
    "ChromaTransformer2DModel": (4, 2, False),
    "CogVideoXTransformer3DModel": (4, 1, True),
    "CogView4Transformer2DModel": (4, 2, True),
    "Flux2Transformer2DModel": (4, 1, False),
    "HunyuanVideoTransformer3DModel": (4, 1, True),
    "LongCatImageTransformer2DModel": (4, 2, True),
    "LTXVideoTransformer3DModel": (4, 1, True),
    "Lumina2Transformer2DModel": (4, 1, False),
    "MochiTransformer3DModel": (4, 1, True),
    "QwenImageTransformer2DModel": (4, 2, True),
    "SanaTransformer2DModel": (4, 1, False),
}


def draw(index: int) -> dict:
    """Every other case is on a trained pipeline."""
    rng = random.Random(index)
    names = list(MODELS)[3:] if index % 2 else list(MODELS)[:3]
    model = names[index // 2 % len(names)]
    length, calls, can_prune = MODELS[model]
    steps = rng.randint(8, 14)
    case = {"model": model, "seed": index, "steps": steps, "calls": calls}
    if model == "flux" and rng.random() < 0.3:
        case["stacks"], length = {"transformer_blocks": "Pattern_1", "single_transformer_blocks": "Pattern_1"}, 3

    def sometimes(chance: float, **fields: object) -> dict:
        return fields if rng.random() < chance else {}

    first = rng.choice([1, rng.randint(1, length - 1)])
    cache = {
        "class": "DBCacheConfig",
        "Fn_compute_blocks": first,
        "Bn_compute_blocks": rng.choice([0, rng.randint(0, length - first - 1)]),
        "residual_diff_threshold": rng.choice([0.05, 0.12, 0.24, 0.4, 0.6, 1.0]),
        "max_warmup_steps": rng.randint(0, 4),
        **sometimes(0.2, max_warmup_steps=6, warmup_interval=rng.randint(2, 3)),
        **sometimes(0.25, max_cached_steps=rng.randint(0, 5)),
        **sometimes(0.5, max_continuous_cached_steps=rng.randint(1, 3)),
        **sometimes(0.15, max_accumulated_residual_diff_threshold=rng.choice([0.3, 1.0])),
        **sometimes(0.3, num_inference_steps=steps),
        **sometimes(
            0.3,
            steps_computation_mask=[1] + [int(rng.random() < 0.4) for _ in range(steps - rng.randint(1, 3))],
            steps_computation_policy=rng.choice(["dynamic", "static"]),
        ),
        **sometimes(
            0.15, force_refresh_step_hint=rng.randint(4, 7), force_refresh_step_policy=rng.choice(["once", "repeat"])
        ),
    }
    prunes = can_prune and rng.random() < 0.3
    if index % 2 and HINT in cache:  # with both, 1.5.3 reports nothing of a bare model
        cache.pop("num_inference_steps", None)
    if calls == 2 and not prunes:  # its DBPrune cannot share distances between branches
        cache |= sometimes(0.3, cfg_diff_compute_separate=False, cfg_compute_first=rng.random() < 0.5)
    if index % 2 and rng.random() < 0.4:
        case["calls"] = rng.randint(1, 2)
        cache |= {"enable_separate_cfg": case["calls"] == 2, "cfg_compute_first": False}
    if prunes:
        if cache.get("force_refresh_step_policy") == "repeat" and steps * case["calls"] % cache[HINT] == 0:
            del cache[HINT]  # after a refresh at the very end, 1.5.3 reports no pruned blocks
        cache |= {
            "class": "DBPruneConfig",
            **sometimes(0.4, enable_dynamic_prune_threshold=True, max_dynamic_prune_threshold=rng.choice([None, 0.9])),
            **sometimes(0.3, non_prune_block_ids=rng.sample(range(length), 2)),
            **sometimes(0.2, force_reduce_calibrator_vram=True),
        }
    elif rng.random() < (0.7 if "stacks" in case else 0.25):
        case["modifiers"] = [{"residual_diff_threshold": 0.3}, {"max_warmup_steps": 1, "max_cached_steps": 4}]

    kind = rng.choice([None, None, None, "TaylorSeer", "TaylorSeer", "TaylorSeer", "FoCa", "DMD"])
    if kind:
        case["calibrator"] = {
            "class": f"{kind}CalibratorConfig",
            **sometimes(0.25, enable_encoder_calibrator=False),
            **sometimes(0.2 * (not prunes), calibrator_cache_type="hidden_states"),
            **sometimes(kind == "TaylorSeer", taylorseer_order=rng.randint(1, 3)),
            **sometimes(kind == "DMD", dmd_history=rng.randint(4, 6), dmd_rank=rng.choice([0, 2])),
        }
    if kind == "DMD":  # even steps and then only skips, since the straight line that it falls back on is faulty there
        cache.pop(HINT, None)
        case.pop("modifiers", None)
        cache |= {"steps_computation_mask": [1] * (steps - 3), "steps_computation_policy": "static"}
    return case | {"cache": cache}


def work(cases: list[dict], folder: Path) -> None:
    """Runs in each environment. The checkout comes last on the path, so that the installed `cache_dit` is used."""
    sys.path.append(str(ROOT))
    import cache_dit
    from benchmarks.compatibility import scenario

    outputs, results = {}, []
    for index, case in enumerate(cases):
        try:
            output, said = scenario.run(case)
            outputs[str(index)] = output.contiguous()
            results.append(said | {"fingerprint": scenario.fingerprint(output)})
        except Exception as error:
            results.append({"error": repr(error)[:200]})
    save_file(outputs, folder / "outputs.safetensors")
    (folder / "results.json").write_text(json.dumps({"version": cache_dit.__version__, "results": results}))


def collect(python: str, first: int, count: int) -> tuple[str, list[dict], dict[str, torch.Tensor]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, str(Path(__file__).resolve()), f"--first={first}", f"--cases={count}", f"--work={folder}"]
        quiet = dict.fromkeys(("CACHE_DIT_LOG_LEVEL", "DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"), "error")
        quiet["PYTHONWARNINGS"] = "ignore"
        subprocess.run(command, cwd=folder, env=os.environ | quiet, check=True)
        done = json.loads(Path(folder, "results.json").read_text())
        outputs = {name: output.clone() for name, output in load_file(Path(folder, "outputs.safetensors")).items()}
        return done["version"], done["results"], outputs


def difference(old: dict, new: dict, gap: float) -> str | None:
    if "error" in old or "error" in new:
        return f"error: {old.get('error')} | {new.get('error')}"
    for name in ("figures", "label"):
        if old[name] != new[name]:
            return f"{name}: {old[name]} | {new[name]}"
    pairs = list(zip(old["distances"], new["distances"], strict=False))
    if len(old["distances"]) != len(new["distances"]) or not all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs):
        return f"distances: {old['distances']} | {new['distances']}"
    return None if gap <= TOLERANCE else f"output: {gap:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--old", help="a Python that has cache-dit 1.5.3")
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--first", type=int, default=0, help="the first case's number, which is its seed")
    parser.add_argument("--record", type=Path, help="save 1.5.3's results there, as in tests/legacy/traces.jsonl")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = [draw(options.first + index) for index in range(options.cases)]
    if options.work:
        work(cases, options.work)
        return 0
    if not options.old:
        parser.error("--old is required")

    version, olds, old_outputs = collect(os.path.abspath(options.old), options.first, options.cases)
    if version != "1.5.3":
        parser.error(f"{options.old} has cache_dit {version}, not 1.5.3")
    if options.record:
        options.record.write_text("".join(json.dumps([c, old]) + "\n" for c, old in zip(cases, olds, strict=True)))
    _, news, new_outputs = collect(sys.executable, options.first, options.cases)

    rows = collections.defaultdict(list)
    for index, (case, old, new) in enumerate(zip(cases, olds, news, strict=True)):
        a, b = old_outputs.get(str(index)), new_outputs.get(str(index))
        gap = math.inf if a is None or b is None else ((a - b).abs().max() / a.abs().max().clamp(min=1)).item()
        if problem := difference(old, new, gap):
            print(f"{json.dumps(case)}\n    1.5.3 | ours, {problem}")
        skipped = any("accumulated_cached_steps" in figures for figures in old.get("figures", ()))
        for name in (case["model"], "all"):
            rows[name].append((skipped, not problem, gap == 0, gap))
    print("| Model | Cases | That skip | Agree | Bit for bit | Largest gap |\n|---|---|---|---|---|---|")
    for name in filter(rows.__contains__, [*MODELS, "all"]):
        *counts, gaps = zip(*rows[name], strict=True)
        print(f"| {name} | {len(gaps)} | {' | '.join(str(sum(count)) for count in counts)} | {max(gaps):.1e} |")
    return int(not all(agrees for _, agrees, *_ in rows["all"]))


if __name__ == "__main__":
    sys.exit(main())
