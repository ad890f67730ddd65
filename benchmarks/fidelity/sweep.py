"""Run some methods' settings on one model, and print a JSON line for each. `curves.py` starts it.

It also runs in cache-dit's environment, where `cache_dit` is that package, so it uses nothing else of ours.
"""

import functools
import inspect
import itertools
import json
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import diffusers
import torch

sys.path.append(str(Path(__file__).parents[2]))  # last, so that an installed cache-dit comes before the checkout

import cache_dit
from benchmarks.models import reference

SPEEDUPS = (1.5, 2, 2.5, 3, 4, 5)
THRESHOLDS = (0.05, 0.08, 0.12, 0.18, 0.27, 0.4, 0.7)
CALIBRATION_SEED = 1000  # added to the seed that is scored


class Subject:
    """A pipeline, and a seeded generation of it as a batch of pixels in [0, 1]."""

    def __init__(self, job):
        self.job, self.is_reference = job, job["model"] in reference.STEPS
        dtype = getattr(torch, job["dtype"])
        if self.is_reference:
            self.pipe = reference.load(job["model"]).to(dtype)
        else:
            kind = getattr(diffusers, job["pipeline"])
            self.pipe = kind.from_pretrained(job["model"], torch_dtype=dtype, use_safetensors=True)
        self.pipe.to(job["device"]).set_progress_bar_config(disable=True)
        self.model = getattr(self.pipe, "transformer", None) or self.pipe.unet
        # Metered from the start: cache-dit reorders Flux's lists of blocks, so a later meter would count its probe.
        self.meter = (reference.work_meter if self.is_reference else multiplications)(self.model)
        self.work = self.meter.__enter__()
        self.parameters = inspect.signature(self.pipe.__call__).parameters
        self.steps = job["steps"] or reference.STEPS.get(job["model"]) or self.parameters["num_inference_steps"].default

    def generate(self, steps, seed, samples):
        if self.is_reference:
            return reference.generate(self.pipe, seed, steps, samples).float().cpu()
        prompts, results = self.job["prompts"], []
        for i in range(seed, seed + samples):
            call = {"prompt": prompts[i % len(prompts)]} if "prompt" in self.parameters else {}
            call |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(i), "output_type": "np"}
            results.append(torch.as_tensor(self.pipe(**call | self.job["set"])[0][0]))
        return torch.stack(results)

    def measure(self, steps):
        """Pixels, work and seconds."""
        self.work[0], start = 0, time.perf_counter()
        pixels = self.generate(steps, self.job["seed"], self.job["samples"])  # on the host, so the device is done
        return pixels, self.work[0], time.perf_counter() - start


@contextmanager
def multiplications(model):
    """Yields `[work]`: the multiplications in the linear and convolutional layers that really ran."""
    work = [0]

    def count(layer, _, output):
        work[0] += output.numel() * layer.weight[0].numel()

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                stack.enter_context(layer.register_forward_hook(count))
        yield work


# A method yields (label, setting). A setting is a context manager that gives the number of steps to run.


@contextmanager
def enabled(subject, **options):
    cache_dit.enable_cache(subject.pipe, **options)
    yield subject.steps
    cache_dit.disable_cache(subject.pipe)


@contextmanager
def hooked(subject, config):
    subject.model.enable_cache(config)
    yield subject.steps
    subject.model.disable_cache()


@contextmanager
def shortened(subject, speedup):
    yield max(1, round(subject.steps / speedup))


def dial(subject):
    for speedup in SPEEDUPS:
        yield speedup, enabled(subject, speedup=speedup)


def calibrated(subject):
    run = functools.partial(subject.generate, subject.steps, subject.job["seed"] + CALIBRATION_SEED, 2)
    for speedup in (2, 3, 4, 5):
        yield speedup, enabled(subject, cache_config=cache_dit.calibrate(subject.pipe, lambda _: run(), speedup))


def fewer_steps(subject):
    for speedup in (*SPEEDUPS, 3.5):
        yield speedup, shortened(subject, speedup)


def dbcache(subject, warmups=(2, 4), orders=(0, 1, 2)):
    for warmup, order in itertools.product(warmups, orders):
        forecast = {"calibrator_config": cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order)} if order else {}
        for threshold in THRESHOLDS:
            config = cache_dit.DBCacheConfig(
                Fn_compute_blocks=1, max_warmup_steps=warmup, residual_diff_threshold=threshold
            )
            yield f"warm-up {warmup}, order {order}, {threshold}", enabled(subject, cache_config=config, **forecast)


def dbcache_and_masks(subject):
    yield from dbcache(subject)
    for preset, order in itertools.product(("slow", "medium", "fast", "ultra"), (1, 2)):
        mask = cache_dit.steps_mask(total_steps=subject.steps, mask_policy=preset)
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, max_warmup_steps=2, steps_computation_mask=mask, steps_computation_policy="static"
        )
        forecast = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order)
        yield f"mask {preset}, order {order}", enabled(subject, cache_config=config, calibrator_config=forecast)


def layer_cache(subject):
    kinds = [kind for kind in {type(part) for part in subject.model.modules()} if kind.__name__.endswith("Attention")]
    for interval in (2, 3, 4, 6, 9):
        config = cache_dit.LayerCacheConfig(layers=kinds, interval=interval, warmup_steps=2)
        yield interval, enabled(subject, cache_config=config)


def first_block(subject):
    for threshold in THRESHOLDS:
        yield threshold, hooked(subject, diffusers.FirstBlockCacheConfig(threshold=threshold))


def taylorseer(subject):
    for interval, order in itertools.product((2, 3, 4, 6, 9), (1, 2)):
        config = diffusers.TaylorSeerCacheConfig(interval, max_order=order, taylor_factors_dtype=subject.model.dtype)
        yield f"every {interval}, order {order}", hooked(subject, config)


def seacache(subject):
    for threshold, most in itertools.product((0.1, 0.17, 0.25, 0.4, 0.7), (2, 5)):
        config = diffusers.SeaCacheConfig(threshold=threshold, max_consecutive_cached=most)
        yield f"{threshold}, at most {most}", hooked(subject, config)


OURS = {
    "calibrated": calibrated,
    "dial": dial,
    "dbcache": functools.partial(dbcache, warmups=(2,), orders=(1,)),
    "layer-cache": layer_cache,
}
PEERS = {
    "cache-dit": dbcache_and_masks,
    "first-block": first_block,
    "taylorseer": taylorseer,
    "seacache": seacache,
    "fewer-steps": fewer_steps,
}


def main(job):
    subject = Subject(job)
    subject.generate(subject.steps, 0, job["samples"] if subject.is_reference else 1)  # warm up
    exact, work, seconds = subject.measure(subject.steps)
    for method in job["methods"]:
        try:
            for label, setting in (OURS | PEERS)[method](subject):
                with setting as steps:
                    pixels, done, took = subject.measure(steps)
                point = {
                    "work": work / done,
                    "time": seconds / took,
                    "psnr": reference.psnr(exact, pixels.nan_to_num()),
                }
                print(json.dumps({"method": method, "setting": label, **point}), flush=True)
        except Exception as error:  # most peers support only some models
            print(f"{method} does not run on {job['model']}: {error!r:.200}", file=sys.stderr)
            del subject
            subject = Subject(job)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
