import json
import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.models import reference, zoo
from cache_dit import compat
from cache_dit.cli import doctor, loading
from tests.support import cases


def rows(done):
    assert done.status == 0, done
    return dict(re.findall(r"^ +(\S.*?)  +(.*)$", done.out, re.M))


def configured(name, **config):
    Path("config.json").write_text(json.dumps({"_class_name": name, **config}))
    return "."


def test_it_describes_a_clean_install(cli):
    done = cli("doctor")
    found = rows(done)
    assert (found["cache_dit"], found["diffusers"]) == (cache_dit.__version__, diffusers.__version__)
    assert found["default"].startswith(loading.choose_device().type)
    assert "Warning" not in done.out
    assert "compile" in found and "native" in found["attention_backend"]
    assert ("int8_weight_only" in found["quantize_config"]) == (found["torchao"] != "not installed")


@pytest.mark.skipif(not compat._is_diffusers_parallelism_available(), reason="this diffusers has no resolver")
def test_it_tells_whether_the_resolver_is_patched(cli):
    assert rows(cli("doctor"))["its resolver"].startswith("patched")
    compat._unpatch_find_submodule()
    try:
        assert rows(cli("doctor"))["its resolver"].startswith("not patched")
    finally:
        compat._maybe_patch_find_submodule()


def test_a_pipeline_needs_no_weights(cli, copy_of_demo):
    for weights in copy_of_demo.glob("*/*.safetensors"):
        weights.unlink()
    found = rows(cli("doctor", "model"))
    assert found["blocks"] == "3 in transformer_blocks, 9 in single_transformer_blocks"
    assert found["sharding"].startswith("likely")


def test_a_full_size_model_takes_no_memory(cli):
    model = configured("FluxTransformer2DModel", guidance_embeds=True)  # FLUX.1-dev
    assert all(weight.is_meta for weight in doctor._build(model)["model"].parameters())
    found = rows(cli("doctor", model))
    assert found["parameters"] == "11,901,408,320 (22.2 GiB in 16 bits)"
    assert found["blocks"] == "19 in transformer_blocks, 38 in single_transformer_blocks"


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_model_of_the_zoo(cli, name):
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    found = rows(cli("doctor", configured(name, **zoo.MODELS[name]["config"])))
    assert re.match(r"\d+ in \w", found["blocks"])
    assert found["default"].startswith("about") == (name != "PriorTransformer")  # whose output is no grid of tokens


def test_a_model_that_cannot_be_sharded_says_why(cli):
    name = "SanaTransformer2DModel"
    assert rows(cli("doctor", configured(name, **zoo.MODELS[name]["config"])))["sharding"].startswith("no: it mixes")


@pytest.mark.parametrize(("name", "tokens", "branches"), [("flux", 64, 1), ("wan", 75, 2)])
def test_the_memory_estimate_is_near_what_a_run_holds(name, tokens, branches):
    pipe = cases.load(name)
    estimates = doctor.cache_bytes(pipe.transformer, tokens, torch.float32.itemsize)
    for policy, estimate in zip(cases.POLICIES.values(), estimates, strict=True):
        reference.generate(cache_dit.enable_cache(pipe, **policy), seed=0, steps=12)
        assert 0.8 < cache_dit.summary(pipe)[0].bytes_held / estimate < 1.25 * branches


@pytest.mark.parametrize("file", ["cache_dit/caching/cache_adapters/__init__.py", "cache_dit-1.5.3.dist-info/METADATA"])
def test_it_warns_of_the_other_cache_dit(cli, monkeypatch, tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("Name: cache_dit\nVersion: 1.5.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    warning = cli("doctor").out.splitlines()[-1]
    assert warning.startswith("Warning: files of vipshop's cache-dit")
    assert str(tmp_path) in warning


@pytest.mark.slow
def test_a_reader_that_leaves_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "cache_dit", "doctor"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 0 and b"BrokenPipe" not in done.stderr
