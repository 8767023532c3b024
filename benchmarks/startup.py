"""Times a new process from its start to its first token, in turns with Transformers, on a checkpoint on disk.

    python benchmarks/startup.py cpu|cuda [--rounds N] [--model FOLDER]

The default checkpoint has the shape of Qwen3-0.6B, random bfloat16 weights and a tokenizer of the same size. It has
just been written, so both programs read it from the page cache. On a GPU this also reports the memory that Tenon holds
beyond weights and KV cache, after a run that reaches its largest step and every size of batch. On a CPU it reports
the most that Tenon has held beyond them, and the CPU time that it takes when idle.
"""

import argparse
import itertools
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers

SHAPE = Path(__file__).parent / "qwen3-0.6b"
BLOCK_SIZE = 16
CPU_PROMPTS, CPU_PROMPT_TOKENS = 4, 512

TENON = """
import sys, tenon
llm = tenon.LLM(sys.argv[1], device=sys.argv[2])
print(llm.generate("the first token", tenon.SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)[0].outputs)
"""
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("the first token", return_tensors="pt").to(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto").to(sys.argv[2])
print(model.generate(**inputs, max_new_tokens=1, do_sample=False).tolist())
"""
BUSY_TENON = """
import random, sys, tenon
llm = tenon.LLM(sys.argv[1], device=sys.argv[2])
settings = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 1, "ignore_eos": True}
prompts = [{"prompt_token_ids": random.choices(range(10_000), k=256)} for _ in range(256)]
llm.generate(prompts, [tenon.SamplingParams(max_tokens=10 + i, **settings) for i in range(256)], use_tqdm=False)
print(llm._engine.stats().num_kv_blocks)
sys.stdin.read()
"""
RESTING_TENON = f"""
import pathlib, sys, time, tenon
llm = tenon.LLM(sys.argv[1], device=sys.argv[2])
prompts = [dict(prompt_token_ids=[token] * {CPU_PROMPT_TOKENS}) for token in range({CPU_PROMPTS})]
llm.generate(prompts, tenon.SamplingParams(max_tokens=1), use_tqdm=False)
peak_kib = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
busy = time.process_time()
time.sleep(1)
print(peak_kib, time.process_time() - busy)
"""


def write_checkpoint(folder: Path, device: str) -> None:
    config = transformers.AutoConfig.from_pretrained(SHAPE)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ("".join(word) for size in range(2, 5) for word in itertools.product(string.ascii_lowercase, repeat=size))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merged = list(itertools.islice(words, config.vocab_size - len(alphabet)))
    vocabulary = {token: index for index, token in enumerate(alphabet + merged)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)  # type: ignore[no-untyped-call]


def run_to_first_line(script: str, model: Path, device: str) -> tuple[float, str, int]:
    """The seconds that it took, the line, and the GPU memory that the process then held."""

    def free_bytes() -> int:
        return torch.cuda.mem_get_info()[0] if device == "cuda" else 0

    free_before, start = free_bytes(), time.perf_counter()
    command = [sys.executable, "-u", "-c", script, str(model), device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline() if process.stdout else ""
        result = time.perf_counter() - start, line, free_before - free_bytes()
    if process.returncode != 0:
        raise SystemExit(f"this failed:{script}")
    return result


def report(model: Path, device: str, rounds: int) -> None:
    times = [[run_to_first_line(script, model, device)[0] for script in (TENON, TRANSFORMERS)] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"start to first token: Tenon {ours:.2f} s, Transformers {theirs:.2f} s, ratio {ours / theirs:.2f}")
    config = transformers.AutoConfig.from_pretrained(model)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * config.dtype.itemsize
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    if device == "cuda":
        _, blocks, held = run_to_first_line(BUSY_TENON, model, device)
        cache = int(blocks) * BLOCK_SIZE * token_bytes
        print(f"GPU memory beyond weights and KV cache: {(held - weights - cache) / 2**30:.2f} GiB")
    else:
        peak_kib, idle_seconds = map(float, run_to_first_line(RESTING_TENON, model, device)[1].split())
        cache = CPU_PROMPTS * CPU_PROMPT_TOKENS * token_bytes
        print(f"peak memory beyond weights and KV in use: {(peak_kib * 1024 - weights - cache) / 1e6:.0f} MB")
        print(f"CPU time in an idle second: {idle_seconds * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            write_checkpoint(Path(folder), arguments.device)
        report(arguments.model or Path(folder), arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
