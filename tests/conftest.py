import gc
import math
import os
import random
from collections import defaultdict

import pytest
import torch

# The models are tiny, and test processes run side by side. The variable reaches those that a test starts.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of the tests marked `sampled`")


def pytest_collection_finish():
    gc.freeze()  # the collector need not walk the imported libraries again


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keep a fixed third of each `sampled` test's cases, besides those that the version matrix runs."""
    if config.getoption("full"):
        return
    cases, dropped = defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("matrix"):
            cases[item.nodeid.partition("[")[0]].append(item)
    for test, group in cases.items():
        dropped |= set(group) - set(random.Random(test).sample(group, math.ceil(len(group) / 3)))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
