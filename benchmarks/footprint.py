"""Measures what a model costs on a CPU besides its steps: the time to start, peak memory, and CPU time when idle.

    python benchmarks/footprint.py [--rounds N]

It writes a seeded bfloat16 checkpoint of the Qwen3-0.6B shape, so the file is in the page cache. Tenon and Transformers
then take turns, each in a new process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

SHAPE = Path(__file__).parent / "qwen3-0.6b"
PROMPTS, PROMPT_TOKENS, IDLE_SECONDS = 4, 512, 2

# Each prints a line at its first token.
TENON = f"""
import json, pathlib, re, sys, time, tenon
llm = tenon.LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True)
params = tenon.SamplingParams(temperature=0, max_tokens=1)
llm.generate({{"prompt_token_ids": list(range(16))}}, params, use_tqdm=False)
print(flush=True)
llm.generate([{{"prompt_token_ids": [i] * {PROMPT_TOKENS}}} for i in range({PROMPTS})], params, use_tqdm=False)
peak_kb = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
busy = time.process_time()
time.sleep({IDLE_SECONDS})
print(json.dumps({{"peak_mb": peak_kb * 1024 / 1e6, "idle_cpu_ms": (time.process_time() - busy) * 1e3}}))
"""
TRANSFORMERS = """
import sys, torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
with torch.inference_mode():
    model(torch.arange(16)[None], logits_to_keep=1).logits.argmax()
print(flush=True)
print("{}")
"""


def measure(program: str, folder: str) -> dict[str, float]:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", program, folder], stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        return {"first_token_s": time.perf_counter() - start, **json.loads(child.stdout.read())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    config = transformers.AutoConfig.from_pretrained(SHAPE)
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        cache = PROMPTS * PROMPT_TOKENS * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
        print(json.dumps({"weights_mb": round(weights / 1e6), "kv_mb": round(cache / 1e6)}), flush=True)
        programs = {"tenon": TENON, "transformers": TRANSFORMERS}
        runs = [{name: measure(program, folder) for name, program in programs.items()} for _ in range(rounds)]
    for name, figures in runs[0].items():
        medians = {key: round(statistics.median(run[name][key] for run in runs), 2) for key in figures}
        print(json.dumps({"engine": name, **medians}))


if __name__ == "__main__":
    main()
