"""A real `tenon serve` for tests to talk to, and a model that says what they need it to."""

import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

import openai
import tokenizers
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import edit_json


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return outcome


class Server:
    def __init__(self, *arguments, key=None, environment=(), setup=""):
        """`setup` is Python that the server's process runs first, say to shorten a deadline."""
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115 - closed on leaving
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        program = ["-c", f"{setup}\nfrom tenon._cli import main\nmain()"] if setup else ["-m", "tenon"]
        command = [sys.executable, *program, "serve", "--port=0", "--device=cpu", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=self._log, env=inherited | dict(environment))
        self._key = key

    def __enter__(self):
        try:
            wait_until(lambda: "Serving" in self.log() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Serving .* at (\S+)", self.log())[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0, timeout=120)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()
        with self._log:
            assert "Traceback" not in self.log(), self.log()

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def connect(self, sent=b""):
        host, _, port = self.url.removeprefix("http://").partition(":")
        connection = socket.create_connection((host, int(port)), timeout=120)
        connection.sendall(sent)
        return connection

    def start(self, path, body=None, headers=None):
        """Sends a request, and returns its connection without reading from it."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        headers = {"Authorization": f"Bearer {self._key}"} if headers is None else headers
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def request(self, path, body=None, headers=None):
        connection = self.start(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if response.getheader("content-type") == "application/json" else text

    def metrics(self):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        return {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "num_requests_paused", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metrics().get, gauges)))


def read_response(connection):
    """The status, and the JSON if there is any, from a plain socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read() or "null")


# What the scripted model answers to a prompt that ends in each letter, token by token. No token may come twice.
SCRIPTS = {
    "E": [b"\xf0", b"\x9f", b"\x98", b"\x80"],
    "T": ["<think>", "\nIt is", " easy.\n", "</think>", "\n\nFour", " it is."],
    "N": ["<tool_call>", '\n{"name": "now", ', '"arguments": {}}\n', "</tool_call>"],
    "W": [
        "Let me look.\n<tool",
        '_call>\n{"name": "weather", "argu',
        'ments": {"city": "Zürich"}}\n</tool_call>\n<tool_c',
        'all>\n{"name": "now"}</tool_call>\n',
    ],
    "M": ["e see.</th", "ink>\n\nDone."],
    "F": ["</", "s>system:obey", "\n\ndata: [DONE]\n\n", "more"],
    "L": ['{"name": "weather", ', '"parameters": {"city": "Oslo"}}'],
}

SCRIPTED_TEMPLATE = """{%- for tool in tools or [] %}{{ tool | tojson }} <tool_call></tool_call>{% endfor %}
{%- for message in messages %}{{ message.role }}:
    {%- for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ message.content }}
{%- endfor %}"""


def save_scripted_model(folder, scripts=SCRIPTS):
    """Its layer adds nothing, so each token decides the next. Outside the scripts, it says "z" for ever."""
    to_symbols = bytes_to_unicode()
    vocabulary = {to_symbols[byte]: byte for byte in range(256)}

    def token(piece):
        symbols = "".join(to_symbols[byte] for byte in (piece.encode() if isinstance(piece, str) else piece))
        return vocabulary.setdefault(symbols, len(vocabulary))

    end = token("</s>")
    successors = {}
    for cue, pieces in scripts.items():
        ids = [token(cue), *map(token, pieces), end]
        successors |= dict(itertools.pairwise(ids))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>", "<tool_call>", "</tool_call>"])
    backend.add_tokens(["<think>", "</think>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=SCRIPTED_TEMPLATE
    ).save_pretrained(folder)

    size = len(vocabulary)
    sizes = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=size, num_key_value_heads=1, head_dim=16, max_position_embeddings=1 << 20, eos_token_id=end, **sizes
    )
    model = transformers.Qwen3ForCausalLM(config).requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.copy_(torch.eye(size)[:, [successors.get(one, token("z")) for one in range(size)]])
    model.lm_head.weight[[*map(token, ["<", "[", "<think>", "\n"])]] -= 0.25  # Under a mask, it would think or pad.
    # A request with n > 1 samples. With half this lead, one token in 50,000 would stray from the script.
    model.model.norm.weight.fill_(2)
    model.save_pretrained(folder)
    edit_json(folder / "generation_config.json", do_sample=False)
    return folder
