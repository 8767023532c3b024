"""Times deterministic mode in turns with the default, on seeded weights of the Qwen3-0.6B shape. Needs a GPU."""

import json
import random
import statistics
import time
from pathlib import Path

import tenon

SHAPE = Path(__file__).parent / "qwen3-0.6b"
ROUNDS = 3


def seconds(llm: tenon.LLM, lengths: list[tuple[int, int]], temperature: float = 0) -> float:
    prompts = [{"prompt_token_ids": random.choices(range(10_000), k=length)} for length, _ in lengths]
    params = [tenon.SamplingParams(temperature=temperature, max_tokens=count, ignore_eos=True) for _, count in lengths]
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def batch_1(llm: tenon.LLM) -> float:
    """The steps that a long answer has more than a short one, at a mean context of 256."""
    return 128 / (seconds(llm, [(176, 144)]) - seconds(llm, [(176, 16)]))


def mixed(llm: tenon.LLM) -> float:
    """256 requests of 100 to 1,024 tokens in and out."""
    draw = random.Random(0)
    lengths = [(draw.randint(100, 1024), draw.randint(100, 1024)) for _ in range(256)]
    return sum(count for _, count in lengths) / seconds(llm, lengths, temperature=0.6)


def main() -> None:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 8192, "num_kv_blocks": 18_000}
    engines = [tenon.LLM(SHAPE, device="cuda", deterministic=mode, **options) for mode in (False, True)]
    for case in (batch_1, mixed):
        # The first round makes the plans, and the median passes over it.
        rounds = [[case(llm) for llm in engines] for _ in range(ROUNDS)]
        default, deterministic = (round(statistics.median(rates)) for rates in zip(*rounds, strict=True))
        figures = {"default": default, "deterministic": deterministic, "share": round(deterministic / default, 2)}
        print(json.dumps({"case": case.__name__} | figures), flush=True)


if __name__ == "__main__":
    main()
