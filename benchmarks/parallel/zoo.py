"""Every zoo class at every layout on gloo: its largest error against one process, or why it is refused.

python -m benchmarks.parallel.zoo [CLASS ...] [--ranks 2 3 4]
"""

import argparse
import functools
from collections import Counter

import diffusers
import torch

from benchmarks.launch import LAYOUTS, error, on_ranks
from benchmarks.models import zoo
from cache_dit import parallel


def outcomes(model, inputs, expected, size, rank):
    errors = []
    for layout in LAYOUTS[size]:
        try:
            errors.append(error(parallel.enable_parallelism(model, *layout)(**inputs), expected))
        except ValueError as refusal:
            if "cannot be sharded" not in str(refusal):
                raise
            return [str(refusal).partition(": ")[2]]
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "classes", nargs="*", default=[name for name in zoo.MODELS | zoo.BEYOND if hasattr(diffusers, name)]
    )
    parser.add_argument("--ranks", nargs="+", type=int, choices=LAYOUTS, default=list(LAYOUTS))
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    verdicts = {}
    for name in args.classes:
        model, inputs = zoo.build(name)
        work = functools.partial(outcomes, model, inputs, model(**inputs))
        found = [x for size in args.ranks for rank in on_ranks(size, functools.partial(work, size)) for x in rank]
        worst = max((x for x in found if isinstance(x, float)), default=0)
        reason = next((x for x in found if isinstance(x, str)), None)
        verdicts[name] = "WRONG" if worst > 1e-4 else "refused" if reason else "matches"
        print(f"{name:45} {verdicts[name]:8} {reason or f'{worst:.0e}'}", flush=True)
    for title, names in {"the zoo": zoo.MODELS, "beyond it": zoo.BEYOND}.items():
        print(f"{title}: {dict(Counter(verdicts[name] for name in names if name in verdicts))}")
    raise SystemExit("WRONG" in verdicts.values())


if __name__ == "__main__":
    main()
