"""The files of `--config`: cache-dit's settings, or a saved plan."""

import re
from pathlib import Path
from typing import Any

import cache_dit
from cache_dit.caching.plans import plan
from cache_dit.cli.errors import CommandError, explained
from cache_dit.cli.results import Kind, Setting
from cache_dit.legacy import settings


def setting_of(path: Path, steps: int) -> tuple[Setting, dict[str, Any]]:
    """The file's row in a comparison, and its arguments for `enable_cache`."""
    name = path.as_posix()
    with explained(f"cannot use --config {name}"):
        with path.open("rb") as file:
            is_plan = re.search(rb'"version"\s*:', file.read(plan.MOST_BYTES))
        if is_plan:
            return Setting(name, Kind.CONFIG, steps, plan=name), {"cache_config": cache_dit.Plan.load(path)}
        options = cache_dit.load_options(path)
        others = [key for key, value in settings._sections(path).items() if key != "cache_config" and value]
    if "cache_config" not in options:
        raise CommandError(f"--config {name} has no cache_config, so there is nothing to compare")
    setting = Setting(name, Kind.CONFIG, steps, config=name)
    if others:
        setting.notes.append(f"Only the cache settings of {name} are used, not its {' or '.join(others)}.")
    if (own := getattr(options["cache_config"], "num_inference_steps", None)) not in (None, steps):
        setting.notes.append(f"{name} is written for {own} steps, and this comparison has {steps}.")
    return setting, options
