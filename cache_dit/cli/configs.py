"""The files of `--config`: settings, or a saved plan."""

import re
from pathlib import Path

import cache_dit
from cache_dit.caching.plans import plan
from cache_dit.cli import deployment
from cache_dit.cli.errors import CommandError, explained
from cache_dit.legacy import settings
from cache_dit.tuning.results import Result
from cache_dit.tuning.settings import as_typed


def result_for(path: Path, steps: set[int | None]) -> Result:
    """The file's row in a comparison whose requests have these numbers of steps."""
    name = path.as_posix()
    with explained(f"cannot use --config {name}"):
        with path.open("rb") as file:
            is_plan = re.search(rb'"version"\s*:', file.read(plan.MOST_BYTES))
        if is_plan:
            return Result({"cache_config": cache_dit.Plan.load(path)}, name, plan=name)
        sections = settings._sections(path)
        needs_ranks = deployment.rank_count() == 1 and sections.pop("parallelism_config", None)
        result = Result(as_typed(cache_dit.load_configs(sections)) if sections else {}, name, config=name)
    if not result.settings:
        raise CommandError(f"--config {name} has nothing to compare" + " without torchrun" * bool(needs_ranks))
    if needs_ranks:
        result.notes.append(f"The parallelism_config of {name} is left out: there is one rank. Start with torchrun.")
    else:
        result.loaded_by = f"**cache_dit.load_configs({name!r})"
    own = getattr(result.settings.get("cache_config"), "num_inference_steps", None)
    if own is not None and (others := steps - {own}):
        result.notes.append(f"{name} is written for {own} steps, and this comparison has {others.pop()}.")
    return result
