"""What `summary` lists: the latest run of whatever holds a cache, and the other settings that it ran under."""

from collections.abc import Iterable
from dataclasses import replace

from cache_dit import optimize, parallel
from cache_dit.caching import scheduler, session
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.samplers import sampler
from cache_dit.models import pipelines
from cache_dit.models.protocols import Target


def latest_stats(target: object, owners: Iterable[Target]) -> list[CacheStats]:
    """The latest run's entries, or one empty entry.

    `owners` hold the target's caches. An adapter is not its own, and gets no entries for single stacks.
    """
    for wrapper in (sampler, scheduler):
        if (own := wrapper.latest_stats(target)) is not None:
            return own or [CacheStats()]
    entries = []
    for owner in [] if target is None else owners:
        model = next(iter(pipelines.denoisers(owner).values()))
        config = parallel.config_of(model) or getattr(model, "_parallelism_config", None)  # a server's own label
        wanted = [stats for stats in session.latest(owner) if owner is target or not stats.stack]
        applied, notes = optimize.applied(owner), optimize.notes(owner)
        for stats in wanted or [CacheStats()] * bool(applied):
            stats = replace(stats, notes=[*stats.notes, *notes], reasons=[*stats.reasons, *notes.values()])
            entries.append(replace(stats, parallelism_config=config, optimizations=applied))
    return entries or [CacheStats()]
