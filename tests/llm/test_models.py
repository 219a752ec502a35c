import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
import transformers
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.llm.models import load

INDEX = "model.safetensors.index.json"
CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel
Path({marker!r}).touch()
class Config(GPT2Config):
    model_type = "homemade"
class Model(GPT2LMHeadModel):
    config_class = Config
"""


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_loaded_model_is_the_saved_one_in_shards_too(folder, gpt):
    (folder / "model.safetensors").unlink()
    gpt.save_pretrained(folder, max_shard_size="40KB")
    assert (folder / INDEX).exists()
    model, _ = load(str(folder), "cpu")
    tokens = torch.randint(400, (2, 20))
    assert_close(model(tokens).logits, gpt(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("bert", "encoder-only"),
        ("distilbert", "encoder-only"),
        ("whisper", "another kind"),
        ("vit", "another kind"),
    ],
)
def test_a_model_that_writes_no_text_is_refused_from_its_config_alone(tmp_path, kind, message):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickle"),
        (lambda f: edit_config(f, transformers_weights="adapter_model.bin"), "pickle"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {"a": "a.bin"}}'), "pickle"),
        (lambda f: os.truncate(f / "model.safetensors", 100), "files are whole"),
        (lambda f: (f / "config.json").write_text("{"), "not a valid JSON"),
        (lambda f: (f / "config.json").unlink(), "not a folder with a config.json"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "no tokenizer"),
        (lambda f: edit_config(f, n_layer=3), "lacks weights"),
    ],
)
def test_a_folder_that_is_not_a_whole_model_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        load(str(folder))


def test_a_models_own_code_runs_only_when_asked(folder, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert type(load(str(folder))[0]) is transformers.GPT2LMHeadModel
    edit_config(folder, model_type="homemade")
    with pytest.raises(UserError, match="--trust-remote-code"):
        load(str(folder))
    assert not marker.exists()
    assert type(load(str(folder), trust_remote_code=True)[0]).__name__ == "Model"
    assert marker.exists()


def test_a_kernel_that_the_config_names_is_not_fetched(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    edit_config(folder, attn_implementation="somebody/kernel")
    assert load(str(folder))[0].config._attn_implementation == "sdpa"


def test_with_no_network_it_says_so(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="not on this machine, and the Hugging Face hub cannot be"):
        load("nobody/nothing")


def test_a_downloaded_model_loads_when_the_network_drops(saved, tmp_path, monkeypatch):
    repository, commit, tries = tmp_path / "models--some--model", "0" * 40, []
    shutil.copytree(saved, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def drop(*_, **__):
        tries.append(1)
        raise ConnectionResetError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", drop)
    assert load("some/model")[0].config.vocab_size == 400
    assert len(tries) == 1


class NoSuchModel(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_an_unknown_model_gets_one_line_from_the_real_command(rows, write_csv, tmp_path):
    with HTTPServer(("127.0.0.1", 0), NoSuchModel) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "iclscope", "audit", write_csv(rows), "--model", "no/such"]
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, cwd=tmp_path
        )
        hub.shutdown()
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "The model no/such was not found" in done.stderr


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"needs transformers.*pip install .*[/.].*\[llm\]"):
        load("gpt2")
