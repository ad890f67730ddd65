"""`cache-dit tune`: load the pipeline, search, and save the settings."""

import argparse

from cache_dit import optimize
from cache_dit.cli import call, deployment
from cache_dit.cli.errors import CommandError, explained, require
from cache_dit.tuning import settings
from cache_dit.tuning.tune import INTERRUPTED, tune


def run(args: argparse.Namespace) -> None:
    # Everything that can be refused comes before the weights are loaded.
    if args.min_psnr is None and args.max_lpips is None:
        raise CommandError("tune needs a floor: --min-psnr DB, such as 30, or --max-lpips X, such as 0.1")
    cls, requests = call.checked(args)
    if args.calibrate and (args.speedup or len(requests) < 2):
        raise CommandError("--calibrate needs at least two requests, and chooses --speedup itself")
    fixed = {name: value for name in ("speedup", *settings.OPTIMIZATIONS) if (value := getattr(args, name)) is not None}
    with explained("cannot use --quantize or --attention"):
        optimize.check(**settings.switched_on(fixed, settings.OPTIMIZATIONS))
    load = deployment.prepare(cls, args)
    if args.max_lpips is not None:
        require("lpips", "lpips")
    if args.out.is_dir():
        raise CommandError(f"--out {args.out} is a folder; name a file, such as fast.yaml")
    deployment.check_writable(args.out.parent, args.out)

    limits = {name: getattr(args, name) for name in ("min_psnr", "max_lpips", "max_seconds", "calibrate")}
    pipe = load()
    with explained(f"{cls.__name__} failed"):
        best = tune(pipe, requests, **limits, **fixed)
    best.measured_on["model"] = " with ".join([args.model, *(f"{lora} at {scale:g}" for lora, scale in args.lora)])
    if deployment.is_first_rank():
        print(best)
        with explained(f"cannot write to --out {args.out}"):
            best.save(args.out)
        print(f"Wrote {args.out}. Use it with:")
        print(f"cache_dit.enable_cache(pipe, **cache_dit.load_configs({args.out.as_posix()!r}))")
    if best.stopped == INTERRUPTED:
        raise KeyboardInterrupt
