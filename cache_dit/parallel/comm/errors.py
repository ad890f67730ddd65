"""The exceptions that the parts of context parallelism raise to one another."""


class Unshardable(Exception):
    """Why a model or block cannot run on shards of the tokens. The message completes "it ..."."""


class RanksLost(RuntimeError):
    """A rank failed between collectives, so the ranks cannot meet again."""
