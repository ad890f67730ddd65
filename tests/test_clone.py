"""The `__init__.py` at the repository's root, as ComfyUI and others come upon it in a clone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
AS_COMFYUI = f"""
import importlib.util, sys
sys.modules.update(dict.fromkeys(["diffusers", "jinja2", "accelerate"]))  # ComfyUI does not require these
import cache_dit as theirs
before = sys.path[:], sys.meta_path[:]
spec = importlib.util.spec_from_file_location("custom_nodes/clone", {str(ROOT / "__init__.py")!r})
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
print(*module.NODE_CLASS_MAPPINGS, *module.NODE_DISPLAY_NAME_MAPPINGS)
assert {{name: m for name, m in sys.modules.items() if name.startswith("cache_dit")}} == {{"cache_dit": theirs}}
assert (sys.path, sys.meta_path) == before
"""


def printed(script, folder):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
def test_the_node_needs_no_diffusers_and_leaves_another_cache_dit_alone(tmp_path):
    (tmp_path / "cache_dit.py").touch()
    assert printed(AS_COMFYUI, tmp_path) == ["CacheDiTSpeedup"] * 2


@pytest.mark.slow
def test_a_clone_called_cache_dit_does_not_hide_the_package(tmp_path):
    (tmp_path / "cache_dit").symlink_to(ROOT)
    script = "import cache_dit; print(cache_dit.__file__, cache_dit.enable_cache.__name__)"
    assert printed(script, tmp_path) == [str(tmp_path / "cache_dit/cache_dit/__init__.py"), "enable_cache"]


def test_imported_under_another_name_it_loads_nothing(tmp_path):
    (tmp_path / "clone").symlink_to(ROOT)
    assert printed("import clone, sys; print({'cache_dit', 'torch'} & sys.modules.keys())", tmp_path) == ["set()"]


def test_the_tests_are_not_named_after_the_clone():
    assert __name__ == "tests.test_clone"
    assert str(ROOT.parent) not in sys.path
