"""`cache_dit.compare` gives the figures that a user gets by hand, and leaves the pipeline as it was."""

import json
import math

import diffusers
import pytest
import torch
from PIL import Image

import cache_dit
from benchmarks.models import reference
from cache_dit.tuning import results
from tests.support import cases
from tests.tuning.support import on_call, psnrs, raising, requests_for, state_of

EAGER = {"backend": "eager"}


@pytest.fixture
def pipe():
    return reference.load("flux")


def scores(result):
    return [sample.scores["psnr"] for sample in result.samples]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_each_setting_gets_the_figures_of_a_run_by_hand(name):
    pipe = cases.load(name)
    requests = [reference.arguments(pipe, 0, 6), reference.arguments(pipe, 1, 9)]
    settings = [cases.POLICIES["blocks"], {"speedup": 3}]
    found = cache_dit.compare(pipe, requests, settings)
    assert [result.settings for result in found] == settings
    for result in found:
        by_hand = psnrs(pipe, requests, result.settings)
        assert scores(result) == pytest.approx(by_hand, abs=0.01)
        assert (result.psnr, result.worst_psnr) == pytest.approx((sum(by_hand) / 2, min(by_hand)), abs=0.01)
    assert found[1].work_speedup == 3
    assert found[1].time_speedup == pytest.approx(found.uncached.seconds / found[1].seconds)
    assert f"{found[1].worst_psnr:.1f} dB" in next(line for line in str(found).splitlines() if "speedup=3" in line)


@pytest.mark.slow
def test_a_request_has_its_own_image_size_steps_and_seed(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES_IN_MEMORY", 1)  # so the uncached results go to disk
    first, second = requests_for(pipe, 2)
    pipe = diffusers.FluxImg2ImgPipeline(**pipe.components)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")

    first |= {"image": Image.open(tmp_path / "red.png"), "strength": 0.5}
    second |= {"image": Image.new("RGB", (48, 32), "blue"), "width": 48, "strength": 1.0, "num_inference_steps": 6}
    given = [second | {"seed": 1}, first | {"image": tmp_path / "red.png", "seed": 0}]
    (result,) = cache_dit.compare(pipe, given, [{"speedup": 2}])
    assert scores(result)[::-1] == pytest.approx(psnrs(pipe, [first, second], {"speedup": 2}), abs=0.01)
    assert [sample.calls for sample in result.samples] == [3, 2]


def test_the_report_shows_a_keyword_that_only_some_requests_have(pipe, tmp_path):
    first, second = requests_for(pipe, 2, 2)
    requests = [first | {"negative_prompt": "<i>blurry"}, second | {"num_inference_steps": 3}]
    page = cache_dit.compare(pipe, requests, [{}]).write_report(tmp_path).read_text(encoding="utf-8")
    _, one, other = page.split('class="card result"')
    assert "negative_prompt=&lt;i&gt;blurry" in one and "negative_prompt" not in other
    assert "num_inference_steps=3" in other and "height=" not in one + other


@pytest.mark.parametrize("on_model", [False, True])
def test_the_pipelines_own_cache_is_no_part_of_the_figures_and_stays(pipe, on_model):
    requests = requests_for(pipe, 1, 6)
    by_hand = psnrs(pipe, requests, {"speedup": 2})
    cache_dit.enable_cache(pipe.transformer if on_model else pipe, speedup=3, scheduler=pipe.scheduler)
    reference.generate(pipe, 0, 6)
    before = state_of(pipe)
    (result,) = cache_dit.compare(pipe, requests, [{"speedup": 2}])
    assert state_of(pipe) == before
    assert scores(result) == pytest.approx(by_hand, abs=0.01)


@pytest.mark.slow
def test_a_setting_that_fails_is_a_row_that_says_why(pipe, tmp_path):
    on_call(pipe, 1 + 4 + 2, raising(torch.OutOfMemoryError("out of <memory>")))
    settings = [{"sped": 2}, {"speedup": 1.3}, {"attention_backend": "nowhere"}, {"speedup": 2}]
    found = cache_dit.compare(pipe, requests_for(pipe, 2, 4), settings)
    *failed, last = found
    for result, word in zip(failed, ["'sped'", "OutOfMemoryError", "nowhere"], strict=True):
        assert word in result.error and result.error in str(found)
        assert math.isnan(result.worst_psnr) and not result.holds(0)
    assert (last.error, len(last.samples)) == (None, 2)
    page = found.write_report(tmp_path / "new").read_text(encoding="utf-8")
    assert "out of &lt;memory&gt;" in page and page.count('class="tile"') == 4
    rows = json.loads((tmp_path / "new/results.json").read_text(), parse_constant=pytest.fail)["settings"]
    assert [row["error"] for row in rows] == [None, *(result.error for result in found)]


@pytest.mark.slow
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_quantised_weights_and_compilation_are_undone_also_after_an_error(pipe, error):
    pytest.importorskip("torchao")
    requests, setting = requests_for(pipe, 1, 4), {"quantize_config": "int8_per_row", "speedup": 1}
    cache_dit.enable_cache(pipe, speedup=2, compile=EAGER)
    reference.generate(pipe, 0, 6)
    before = state_of(pipe)
    (result,) = cache_dit.compare(pipe, requests, [setting])
    assert state_of(pipe) == before
    assert scores(result) == pytest.approx(psnrs(reference.load("flux"), requests, setting), abs=0.01)
    assert result.psnr < 100 and "int8_per_row" in str(result).splitlines()[1][len(result.name) :]
    on_call(pipe, 1 + 4 + 1 + 2, raising(error()))
    if error is KeyboardInterrupt:
        with pytest.raises(error):
            cache_dit.compare(pipe, requests, [setting])
    else:
        assert "OutOfMemoryError" in cache_dit.compare(pipe, requests, [setting])[0].error
    assert state_of(pipe) == before


@pytest.mark.slow
def test_a_pipeline_that_is_already_quantised(pipe):
    pytest.importorskip("torchao")
    cache_dit.enable_cache(pipe, quantize_config="int8_weight_only")
    requests = requests_for(pipe, 1)
    dial, again = cache_dit.compare(pipe, requests, [{"speedup": 2}, {"quantize_config": "int8_per_row"}])
    assert scores(dial) == pytest.approx(psnrs(pipe, requests, {"speedup": 2}), abs=0.01)
    assert "quanti" in again.error


@pytest.mark.slow
def test_a_lora_and_offload_are_part_of_the_pipeline(pipe):
    torch.manual_seed(0)
    layer, width = "transformer.transformer_blocks.0.attn.to_v", pipe.transformer.inner_dim
    pipe.load_lora_weights(
        {f"{layer}.lora_A.weight": torch.randn(2, width), f"{layer}.lora_B.weight": torch.randn(width, 2) / 9}
    )
    requests = [request | {"joint_attention_kwargs": {"scale": 0.5}} for request in requests_for(pipe, 1, 6)]
    pipe.enable_model_cpu_offload(device="cpu")
    by_hand, before = psnrs(pipe, requests, {"speedup": 2}), state_of(pipe)
    (result,) = cache_dit.compare(pipe, requests, [{"speedup": 2}])
    assert scores(result) == pytest.approx(by_hand, abs=0.01) and state_of(pipe) == before


@pytest.mark.slow
def test_a_pipeline_that_swaps_its_attention_for_a_call_gets_it_back():
    pixart = reference.load("pixart")
    request = reference.arguments(pixart, 0, 4) | {"pag_scale": 2.0}
    pipe = diffusers.PixArtSigmaPAGPipeline(**pixart.components, pag_applied_layers="blocks.1")
    before = pipe.transformer.attn_processors
    cache_dit.compare(pipe, [request], [{"speedup": 2}])
    assert pipe.transformer.attn_processors == before


@pytest.mark.parametrize("function", [lambda *given: cache_dit.compare(*given, [{}]), cache_dit.tune])
@pytest.mark.parametrize(
    ("bad", "said"),
    [
        ({"hight": 32}, r"requests\[2\]: 'hight'; did you mean 'height'"),
        ({"max_sequence_length": 9999}, r"requests\[2\].*max_sequence_length"),
        ({"prompt": "as well as its embeddings"}, r"requests\[2\].*prompt_embeds"),
        ({"seed": 1.5}, r"seed of requests\[2\].*1.5"),
        ({"seed": 2**64}, r"seed of requests\[2\]"),
        ({"num_inference_steps": 0}, r"num_inference_steps of requests\[2\]"),
        ({"generator": torch.Generator()}, r"requests\[2\] has a generator"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_runs(shared, function, bad, said):
    pipe, calls = shared
    *good, last = requests_for(pipe, 3)
    with pytest.raises(ValueError, match=said):
        function(pipe, [*good, last | bad], *[30] * (function is cache_dit.tune))
    assert not calls


@pytest.fixture(scope="module")
def shared():
    pipe = reference.load("flux")
    return pipe, on_call(pipe, 0, None)


def test_a_request_that_only_the_model_rejects_costs_one_step_of_each_shape(pipe):
    calls, (*good, last) = on_call(pipe, 0, None), requests_for(pipe, 3)
    with pytest.raises(ValueError, match=r"requests\[2\]: RuntimeError"):
        cache_dit.compare(pipe, [*good, last | {"prompt_embeds": torch.zeros(1, 8, 3)}], [{}])
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("requests", "settings", "said"),
    [
        ([], [{}], "requests must hold at least one"),
        ({"prompt": "a boot"}, [{}], "requests must be a list of dicts"),
        (["a boot"], [{}], r"requests\[0\] must be a dict"),
        ([{}], [], "settings must hold at least one"),
        ([{}], {"speedup": 2}, "settings must be a list of dicts"),
        ([{}], [{}, 3], r"settings\[1\] must be a dict"),
    ],
)
def test_what_is_no_list_of_dicts_is_refused(shared, requests, settings, said):
    with pytest.raises((TypeError, ValueError), match=said):
        cache_dit.compare(shared[0], requests, settings)


def test_a_bare_model_is_refused(shared):
    with pytest.raises(TypeError, match="must be a pipeline"):
        cache_dit.compare(shared[0].transformer, [{}], [{}])


def test_a_spool_goes_to_disk_when_it_is_large(monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES_IN_MEMORY", 10)
    spool = results.Spool()
    spool["a"] = b"first"
    assert spool["a"] == b"first" and spool._file.name is None
    spool["b"] = b"the second"
    assert (spool["a"], spool["b"]) == (b"first", b"the second") and spool._file.name is not None
