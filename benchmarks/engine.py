"""Times Tenon on the Qwen3-0.6B shape, in turns with the machine's limits and with Transformers.

    python benchmarks/engine.py cpu|cuda [--rounds N] [--no-peer]

Weights are seeded bfloat16. Times are wall-clock through `LLM.generate`, so scheduling and sampling count.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import tenon

SHAPE = Path(__file__).parent / "qwen3-0.6b"
CONFIG = transformers.AutoConfig.from_pretrained(SHAPE)
Q_WIDTH = CONFIG.num_attention_heads * CONFIG.head_dim
KV_WIDTH = CONFIG.num_key_value_heads * CONFIG.head_dim
LAYER_WEIGHTS = (
    CONFIG.num_hidden_layers * CONFIG.hidden_size * (2 * Q_WIDTH + 2 * KV_WIDTH + 3 * CONFIG.intermediate_size)
)
HEAD_WEIGHTS = CONFIG.vocab_size * CONFIG.hidden_size
BYTES_PER_VALUE = 2

Generate = Callable[[list[list[int]], int], object]


@dataclass
class Limits:
    bytes_per_s: float
    flops_per_s: float


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def prompts(batch: int, length: int) -> list[list[int]]:
    return [random.choices(range(10_000), k=length) for _ in range(batch)]


@dataclass
class Decode:
    batch: int
    context: int
    steps: int

    def __str__(self) -> str:
        return f"decode, batch {self.batch}, context {self.context}"

    def limit(self, machine: Limits) -> float:
        cached = self.batch * self.context * CONFIG.num_hidden_layers * 2 * KV_WIDTH
        reading = (LAYER_WEIGHTS + HEAD_WEIGHTS + cached) * BYTES_PER_VALUE / machine.bytes_per_s
        return self.batch / max(reading, 2 * self.batch * (LAYER_WEIGHTS + HEAD_WEIGHTS) / machine.flops_per_s)

    def measure(self, generate: Generate) -> float:
        """A long run less a short one leaves decode steps whose mean context is the stated one."""
        # Each run has its own prompts, or the second would find them in the prefix cache.
        first, second = (prompts(self.batch, self.context - self.steps // 2) for _ in range(2))
        span = seconds(lambda: generate(first, 1 + self.steps)) - seconds(lambda: generate(second, 1))
        return self.batch * self.steps / span


@dataclass
class Prefill:
    tokens: int

    def __str__(self) -> str:
        return f"prefill, {self.tokens} tokens"

    def limit(self, machine: Limits) -> float:
        attention = CONFIG.num_hidden_layers * Q_WIDTH * self.tokens
        return machine.flops_per_s / (2 * (LAYER_WEIGHTS + attention))

    def measure(self, generate: Generate) -> float:
        ids = prompts(1, self.tokens)
        return self.tokens / seconds(lambda: generate(ids, 1))


CASES = {
    "cpu": [Decode(1, 256, 96), Prefill(512)],
    "cuda": [Decode(1, 256, 128), Decode(32, 1024, 64), Prefill(4096)],
}


def cpu_limits() -> Limits:
    rates = json.loads(
        subprocess.check_output([sys.executable, "-m", "tenon", "bench", "limits", "--device=cpu", "--json"])
    )
    return Limits(rates["bytes_per_s"], rates["flops_per_s"])


def cuda_limits() -> Limits:
    def best_seconds(work: Callable[[], object]) -> float:
        return min(seconds(lambda: ([work() for _ in range(10)], torch.cuda.synchronize())) for _ in range(3)) / 10

    memory = torch.randn(2**30, device="cuda")
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return Limits(memory.nbytes / best_seconds(memory.sum), 2 * 8192**3 / best_seconds(lambda: square @ square))


def open_tenon(device: str) -> Generate:
    llm = tenon.LLM(
        SHAPE, device=device, load_format="dummy", skip_tokenizer_init=True, max_model_len=8192, max_num_seqs=32
    )
    return lambda ids, count: llm.generate(
        [{"prompt_token_ids": prompt} for prompt in ids],
        tenon.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
        use_tqdm=False,
    )


def open_transformers(device: str) -> Generate:
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig()
    return lambda ids, count: model.generate(torch.tensor(ids, device=device), max_new_tokens=count).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true", help="leave Transformers out")
    options = parser.parse_args()

    random.seed(0)
    read_limits = cuda_limits if options.device == "cuda" else cpu_limits
    engines = {"tenon": open_tenon(options.device)}
    if not options.no_peer:
        engines["transformers"] = open_transformers(options.device)
    for case in CASES[options.device]:
        case.measure(engines["tenon"])  # Makes the plans.
        rounds = [
            {"limit": case.limit(read_limits())} | {name: case.measure(engine) for name, engine in engines.items()}
            for _ in range(options.rounds)
        ]
        tok_s = {name: round(statistics.median(figures[name] for figures in rounds), 1) for name in rounds[0]}
        share = statistics.median(figures["tenon"] / figures["limit"] for figures in rounds)
        print(json.dumps({"case": str(case), "tok_s": tok_s, "share_of_limit": round(share, 2)}), flush=True)


if __name__ == "__main__":
    main()
