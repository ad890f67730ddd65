import gc
import importlib
import os

import pytest
import torch

from cache_dit import compat
from tests.support.resolver import NATIVE

# The models are tiny, and test processes run side by side. The variable reaches those that a test starts.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


class PlainRoot:
    """Keeps pytest from importing the root's `__init__.py`, which is ComfyUI's, and searching the folder above it."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(PlainRoot())  # a conftest's own hooks do not reach the folder above it


def pytest_collection_finish():
    gc.freeze()  # the collector need not walk the imported libraries again


@pytest.fixture
def native_hooks():
    """diffusers' hook module, unpatched."""
    if not NATIVE:
        pytest.skip("this diffusers has no context parallelism")
    module = importlib.import_module("diffusers.hooks.context_parallel")
    before = module._find_submodule_by_name
    compat._unpatch_find_submodule()
    yield module
    module._find_submodule_by_name = before
