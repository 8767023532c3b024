"""Times what a training loop asks of the engine, on a dense shape with seeded weights.

    python benchmarks/fine_tuning.py SHAPE [--device cpu|cuda] [--requests 32] [--adapters 8] [--rank 16]

Decoding is timed in turns without enable_lora, with it and no adapter, and with adapters on every projection.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import transformers

import tenon
from tenon._bench.engine_cases import NO_DRAFTS

PROMPT_TOKENS = 16


def seconds_of(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def save_adapter(folder: Path, model: torch.nn.Module, rank: int) -> Path:
    tensors = {}
    for name, module in model.model.named_modules(prefix="base_model.model.model"):
        if isinstance(module, torch.nn.Linear):
            tensors[f"{name}.lora_A.weight"] = 0.02 * torch.randn(rank, module.in_features, dtype=torch.bfloat16)
            tensors[f"{name}.lora_B.weight"] = 0.02 * torch.randn(module.out_features, rank, dtype=torch.bfloat16)
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def decode_speed(llm: tenon.LLM, loras: list[tenon.LoRARequest | None], tokens: int) -> float:
    """A long run less a short one."""
    prompts = [{"prompt_token_ids": random.choices(range(1000), k=PROMPT_TOKENS)} for _ in loras]

    def run(count: int) -> float:
        params = tenon.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        return seconds_of(llm.generate, prompts, params, lora_request=loras, use_tqdm=False)

    return len(loras) * tokens / (run(2 + tokens) - run(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("--device", default="cpu")
    for name, default in {"requests": 32, "adapters": 8, "rank": 16, "tokens": 32, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(options.shape))
    settings = {"device": options.device, "dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}
    settings |= {"speculative_config": NO_DRAFTS, "enable_prefix_caching": False, "max_num_seqs": options.requests}
    settings["max_model_len"] = PROMPT_TOKENS + 2 + options.tokens
    plain = tenon.LLM(options.shape, **settings)
    llm = tenon.LLM(options.shape, enable_lora=True, max_loras=options.adapters, max_lora_rank=options.rank, **settings)
    with tempfile.TemporaryDirectory() as root:
        folder = save_adapter(Path(root, "adapter"), model, options.rank)  # Each id gets a copy of its own in memory.
        adapters = [tenon.LoRARequest(str(id_), id_, folder) for id_ in range(1, 1 + options.adapters)]
        none, mixed = [None] * options.requests, [adapters[i % len(adapters)] for i in range(options.requests)]
        cases = {"base": (plain, none), "no adapter": (llm, none), "adapters": (llm, mixed)}
        rounds = [[decode_speed(*case, options.tokens) for case in cases.values()] for _ in range(1 + options.rounds)]
    speeds = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]  # The first makes the plans.
    for name, speed in zip(cases, speeds, strict=True):
        print(f"{name:<16}{speed:9.1f} tok/s, {speed / speeds[0]:.0%} of the base")
    del plain, cases

    weights = {
        name: torch.empty(each.shape, dtype=torch.bfloat16, device=options.device).normal_(0, 0.02)
        for name, each in model.named_parameters()
    }
    print(f"update_weights  {seconds_of(llm.update_weights, weights):9.2f} s")
    del weights
    print(f"sleep           {seconds_of(llm.sleep):9.2f} s")
    if options.device == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        print(f"in use, asleep  {(total - free) / 2**30:9.2f} GiB of the GPU")
    print(f"wake_up         {seconds_of(llm.wake_up):9.2f} s")


if __name__ == "__main__":
    main()
