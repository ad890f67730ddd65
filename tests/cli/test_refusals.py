"""Each mistake gets one line that names it, before any weights are loaded."""

import http.server
import json
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from cache_dit.cli import arguments, call, loading
from tests.cli.support import TINY


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(loading, "load_pipeline", lambda *_: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--sped 2", "--sped"),
        ("--speed 2", "--speed"),
        ("--speedup 0.5", "'0.5'"),
        ("--speedup nan", "'nan'"),
        ("--speedup inf", "'inf'"),
        ("--speedup fast", "'fast'"),
        ("--steps 0", "--steps"),
        ("--steps 2.5", "whole number"),
        ("--height -8", "--height"),
        ("--min-psnr high", "--min-psnr"),
        ("--dtype int8", "int8"),
        ("--device gpu", "--device gpu"),
        ("--device cuda:99", "--device cuda:99"),
        ("--cpu-offload", "needs an accelerator"),
        ("--set guidance_scale", "KEY=VALUE"),
        ("--set guidence_scale=3", "did you mean 'guidance_scale'"),
        ("--set guidance_scale=high", "'high'"),
        ("--set num_inference_steps=3", "use --steps"),
        ("--set height=64", "contradicts --height 32"),
        ("--set sigmas=[1,0.5]", "lists 2 steps"),
        ("--prompts missing.txt", "missing.txt"),
        ("--prompts .", "cannot read the prompt file"),
        ("--config missing.yaml", "missing.yaml"),
        ("--config prompts.txt", "cannot use --config prompts.txt"),
        ("--lora missing.safetensors", "missing.safetensors"),
        ("--lora loras/missing.safetensors", "missing.safetensors"),
        ("--lora prompts.txt", "not a .safetensors file"),
        ("--lora .=strong", "scale must be a number"),
        ("--check", "needs --min-psnr"),
        ("--requests prompts.txt", "line 1 of prompts.txt"),
        ("--out prompts.txt", "--out prompts.txt"),
    ],
)
def test_a_bad_flag(compare, no_loading, flags, said):
    assert said in compare(*flags.split()).refusal
    assert not Path("out").exists()


def test_no_command_and_no_prompts(cli, no_loading):
    assert "required" in cli().refusal
    assert "needs --prompts" in cli("compare", loading.DEMO).refusal


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"", "empty"), (b"\xef\xbb\xbf\r\n \t\r\n", "empty"), ("café".encode("cp1252"), "UTF-8"),
     ("a boot".encode("utf-16"), "UTF-8"), ("a boot\n".encode("utf-16-le"), "UTF-16"),
     ("a boot".encode("utf-16-be"), "UTF-16"), ("сапог".encode("utf-16-le"), "UTF-16")],
)  # fmt: skip
def test_a_bad_prompt_file(compare, no_loading, data, said):
    Path("prompts.txt").write_bytes(data)
    assert said in compare().refusal


@pytest.mark.parametrize("text", ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n{}\r\n", "\n\n {} \n \t\n{}\n\n", "{}\r{}\r"])
def test_how_a_prompt_file_was_saved_changes_nothing(tmp_path, text):
    prompts = ['a "café", #1; at\u2028night', "红色的靴子"]
    (tmp_path / "p").write_bytes(text.format(*prompts).encode())
    assert arguments.parse(["compare", "model", "--prompts", str(tmp_path / "p")]).prompts == prompts


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=8", 8), ("a=3.5", 3.5), ("a=FALSE", False), ("a=none", None), ("a=[1, 2]", [1, 2]), ("a=x=y z", "x=y z"),
     ("a={[]: 1}", "{[]: 1}"), ("a=", ""), ("negative_prompt=1984", "1984"), ("prompt_2=none", "none")],
)  # fmt: skip
def test_a_set_value_is_a_literal_or_else_text(text, value):
    ((_, parsed),) = arguments.parse(["compare", "model", "--set", text]).set
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize("command", ["compare", "doctor"])
def test_a_missing_model(cli, no_loading, command):
    assert "nowhere is neither a folder nor a hub name" in cli(command, "nowhere").refusal
    assert "neither a folder" in cli(command, "prompts.txt").refusal
    assert "has no model_index.json" in cli(command, ".").refusal
    Path("model_index.json").write_text("{")
    assert "cannot read model_index.json" in cli(command, ".").refusal
    Path("model_index.json").write_text('{"_class_name": "FuturePipeline"}')
    assert "FuturePipeline" in cli(command, ".").refusal


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on this machine that serves the demo's files. Gives the names that were asked for."""
    asked, folders = [], {"/acme/tiny": loading.DEMO, "/mirror/bare": loading.DEMO / "transformer"}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            model, _, name = self.path.partition("/resolve/main/")
            asked.append(name)
            missing = "RepoNotFound" if model not in folders else not (folders[model] / name).is_file()
            data = b"" if missing else (folders[model] / name).read_bytes()
            self.send_response(404 if missing else 200)
            headers = {"Content-Length": len(data), "ETag": f'"{len(data)}"', "X-Repo-Commit": "a" * 40}
            if missing and not model.startswith("/mirror"):
                headers["X-Error-Code"] = "EntryNotFound" if missing is True else missing
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download, place = huggingface_hub.hf_hub_download, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *file: download(*file, endpoint=place, cache_dir=tmp_path / "hub", token=False),
        )
        yield asked
        server.shutdown()


def test_a_hub_name_is_checked_from_its_configs_alone(cli, hub, no_loading):
    assert "the hub does not give it" in cli("compare", "acme/missing", "--prompts", "prompts.txt").refusal
    assert "3 in transformer_blocks" in cli("doctor", "acme/tiny").out
    assert "did you mean" in cli("compare", "acme/tiny", "--prompts", "prompts.txt", "--set", "hight=8").refusal
    assert set(hub) == {"model_index.json", "transformer/config.json"}


def test_a_mirror_need_not_say_why_a_file_is_missing(cli, hub):
    assert "3 in transformer_blocks" in cli("doctor", "mirror/bare").out
    assert hub[0] == "model_index.json"


def test_a_missing_extra_says_what_to_install(compare, no_loading, monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    assert "pip install '.[lpips]'" in compare("--lpips").refusal
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install '.[compare]'" in compare().refusal


def test_a_missing_input_picture(compare, no_loading):
    assert "cannot open --set image=cat.png" in compare("--set", "image=cat.png").refusal


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"prompt": "a boot",}', "not one JSON object"),
        ('["a boot"]', "not one JSON object"),
        ('{"prompt": "a boot", "prompt": "a bag"}', "given 2 times"),
        ('{"prompt": "a boot", "Height": 32}', "did you mean 'height'"),
        ('{"prompt": "a boot", "guidance_scale": "3,5"}', "'3,5'"),
        ('{"prompt": "a boot", "guidance_scale": NaN}', "got nan"),
        ('{"prompt": "a boot", "seed": -1}', "the seed of line 3"),
        ('{"prompt": "a boot", "image": "cat.png"}', "cat.png"),
        ('{"prompt": "a boot", "output_type": "pil"}', "not allowed"),
        ('{"seed": 1}', "needs 'prompt'"),
        ('{"prompt": null}', "needs 'prompt'"),
    ],
)
@pytest.mark.parametrize("command", ["compare", "tune"])
def test_a_bad_request_is_named_by_its_line(cli, no_loading, command, line, said):
    Path("r.jsonl").write_text(f'{{"prompt": "a bag"}}\n\n{line}\n')
    refusal = cli(command, loading.DEMO, "--requests", "r.jsonl", "--min-psnr", 30).refusal
    assert said in refusal and "line 3 of r.jsonl" in refusal


@pytest.mark.parametrize("text", ["{}\n{}\n", "\ufeff{}\r\n{}\r\n", "\n\n {} \n \t\n{}"])
def test_how_a_request_file_was_saved_changes_nothing(tmp_path, text):
    lines = ['{"prompt": "a café at\u2028night", "image": "a.png"}', '{"ip_adapter_image": ["in/b.png"], "seed": 2}']
    (tmp_path / "r").write_bytes(text.format(*lines).encode())
    assert list(arguments.parse(["tune", "model", "--requests", str(tmp_path / "r")]).requests.values()) == [
        {"prompt": "a café at\u2028night", "image": tmp_path / "a.png"},
        {"ip_adapter_image": [tmp_path / "in/b.png"], "seed": 2},
    ]


def test_requests_that_were_exported_from_a_table_with_empty_cells(cli):
    Path("r.jsonl").write_text(
        '{"prompt":"a boot","num_inference_steps":12.0,"seed":null,"height":32.0,"guidance_scale":null,"image":null}\n'
        '{"prompt":"a bag","num_inference_steps":null,"seed":7.0,"height":null,"guidance_scale":4.0,"image":null}\n'
    )
    cls, found = call.checked(arguments.parse(["tune", str(loading.DEMO), "--requests", "r.jsonl", "--steps", "6"]))
    assert cls.__name__ == "FluxPipeline" and [json.dumps(each, sort_keys=True) for each in found] == [
        '{"height": 32, "num_inference_steps": 12, "prompt": "a boot", "seed": 0}',
        '{"guidance_scale": 4.0, "num_inference_steps": 6, "prompt": "a bag", "seed": 7}',
    ]


def test_a_table_that_is_given_for_prompts_is_not_read_as_text_in_silence(cli, caplog):
    Path("p.CSV").write_text("Prompt,Category\na boot,Shoes\n")
    arguments.parse(["tune", "model", "--prompts", "prompts.txt"])
    arguments.parse(["tune", "model", "--prompts", "p.CSV"])
    assert len(caplog.messages) == 1 and "whole line of p.CSV" in caplog.text


def test_a_misspelt_backend_in_a_file(compare, no_loading):
    Path("fast.yaml").write_text("attention_backend: flesh")
    assert "'flesh'" in compare("--config", "fast.yaml").refusal


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "needs a floor"),
        ("--min-psnr high", "'high'"),
        ("--min-psnr 30 --out .", "is a folder"),
        ("--min-psnr 30 --out prompts.txt/fast.yaml", "cannot write"),
        ("--min-psnr 30 --calibrate --speedup 2", "--calibrate"),
    ],
)
def test_a_bad_flag_of_tune(cli, no_loading, flags, said):
    assert said in cli("tune", loading.DEMO, "--prompts", "prompts.txt", *flags.split()).refusal


def test_pickled_weights_are_not_loaded(cli, copy_of_demo):
    weights = copy_of_demo / "transformer" / "diffusion_pytorch_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    done = cli("compare", "model", "--prompts", "prompts.txt", "--steps", 2, *TINY)
    assert done.status == 2
    assert "cannot load model" in done.err.splitlines()[-1]


def test_a_value_that_the_pipeline_refuses_ends_in_one_line(compare):
    done = compare("--set", "max_sequence_length=9999")
    assert done.status == 2
    assert done.err.splitlines()[-1].startswith("cache-dit: error: FluxPipeline failed: ValueError: ")
    assert "requests[0]: ValueError: `max_sequence_length`" in done.err
    assert list(Path("out").iterdir()) == []
