"""What is fetched from the Hugging Face hub, which a server on loopback stands in for."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from checkpoint_edits import fingerprint
from gguf_files import write_gguf
from lora_adapters import open_merged, save_adapter
from support import BOS, assert_right_in_float32, edit_json, generate, open_judge, open_llm

COMMIT = "c0" * 20
TEXT_AND_SETTINGS = {
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
}


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `server.root` as a repository of the organisation "org"."""

    def do_GET(self):
        self.server.authorizations.add(self.headers.get("Authorization"))
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        if parts[0] == "api":
            files = sorted((self.server.root / parts[3]).iterdir())
            tree = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"} for file in files]
            info = {"id": "org/" + parts[3], "sha": COMMIT, "siblings": [{"rfilename": file.name} for file in files]}
            body = json.dumps(tree if parts[4:5] == ["tree"] else info).encode()
        elif (file := self.server.root / parts[1] / parts[4]).exists():
            body = file.read_bytes()
            self.server.fetched.add(file.name)
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched, server.authorizations = tmp_path, set(), set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def assert_fetches(hub, monkeypatch, original, weights):
    """And that the same then loads offline."""
    assert fingerprint("org/model") == fingerprint(original)
    assert hub.fetched == TEXT_AND_SETTINGS | weights
    shutil.rmtree(hub.root / "model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fingerprint("org/model") == fingerprint(original)


def test_exactly_the_shards_that_the_index_names_are_fetched(hub, checkpoints, monkeypatch):
    folder = shutil.copytree(checkpoints("qwen2"), hub.root / "model")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"pytorch_model[a]-'))
    shards = set()
    for stale in list(folder.glob("model-*.safetensors")):
        shards.add(stale.name.replace("model-", "pytorch_model[a]-"))
        shutil.copy(stale, folder / stale.name.replace("model-", "pytorch_model[a]-"))
    (folder / "pytorch_model.bin").write_text("stale")
    assert len(shards) > 1
    assert_fetches(hub, monkeypatch, checkpoints("qwen2"), shards | {index.name})


def test_hf_token_goes_with_every_request(hub, editable):
    open_llm("org/model", hf_token="hf_made_up")
    assert hub.authorizations == {"Bearer hf_made_up"}


def test_a_single_file_comes_before_an_index(hub, checkpoint, editable, monkeypatch):
    (editable / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-1.safetensors"}}')
    (editable / "model-1.safetensors").write_text("stale")
    assert_fetches(hub, monkeypatch, checkpoint, {"model.safetensors"})


def test_the_file_that_the_config_names_is_fetched(hub, checkpoint, editable, monkeypatch):
    shutil.copy(editable / "model.safetensors", editable / "tuned.safetensors")
    edit_json(editable / "config.json", transformers_weights="tuned.safetensors")
    assert_fetches(hub, monkeypatch, checkpoint, {"tuned.safetensors"})


def test_a_pytorch_file_is_fetched_if_there_is_no_other(hub, checkpoint, editable, monkeypatch):
    torch.save(load_file(editable / "model.safetensors"), editable / "pytorch_model.bin")
    (editable / "model.safetensors").unlink()
    (editable / "training_args.bin").write_text("unwanted")
    assert_fetches(hub, monkeypatch, checkpoint, {"pytorch_model.bin"})


def test_no_weights_are_fetched_for_a_model_that_cannot_run(hub, editable):
    edit_json(editable / "config.json", hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act"):
        open_llm("org/model")
    assert hub.fetched <= TEXT_AND_SETTINGS


@pytest.mark.parametrize("beside", [[], ["config.json"], ["config.json", "model.safetensors", "tokenizer.json"]])
def test_a_repository_is_an_adapter_unless_it_has_weights_too(hub, checkpoint, beside):
    folder = save_adapter(hub.root / "tuned", checkpoint)
    for name in beside:
        shutil.copy(checkpoint / name, folder)
    judge = open_judge(checkpoint) if "model.safetensors" in beside else open_merged(checkpoint, folder)
    assert_right_in_float32(judge, generate(open_llm("org/tuned"), "Hello"))


def test_the_tokenizer_may_be_a_repository_with_nothing_else(hub, editable):
    (hub.root / "words").mkdir()
    for file in editable.glob("tokenizer*"):
        file.rename(hub.root / "words" / file.name)
    assert generate(open_llm(editable, tokenizer="org/words"), "a")[0].prompt_token_ids == [BOS, 64]


@pytest.mark.parametrize(
    ("name", "fetched"),
    [
        ("org/m-GGUF", {"m-Q4_K_M.gguf"}),
        ("org/m-GGUF:ud-q4_k_m", {"m-UD-Q4_K_M.gguf"}),
        ("org/m-GGUF:F16", {"m-F16-00001-of-00002.gguf", "m-F16-00002-of-00002.gguf"}),
    ],
)
def test_only_the_gguf_file_of_the_tag_is_fetched(hub, checkpoint, monkeypatch, name, fetched):
    folder = hub.root / "m-GGUF"
    folder.mkdir()
    shutil.rmtree(write_gguf(checkpoint, folder / "m-F16.gguf", split_max_tensors=30))
    shutil.rmtree(write_gguf(checkpoint, folder / "m-Q4_K_M.gguf"))
    for other in ("m-UD-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf"):
        shutil.copy(folder / "m-Q4_K_M.gguf", folder / other)
    expected = fingerprint(folder / "m-Q4_K_M.gguf")
    assert fingerprint(name) == expected
    assert hub.fetched == fetched
    with pytest.raises(ValueError, match=r"no GGUF file for Q8_0.*m-BF16\.gguf"):
        open_llm("org/m-GGUF:Q8_0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fingerprint(name) == expected
