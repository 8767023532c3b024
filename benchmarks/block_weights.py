"""Writes a GGUF file of a Llama or Qwen3 shape, with random blocks, and times it.

    python benchmarks/block_weights.py SHAPE FILE [--mixture Q4_K_M] [--layers N] [--device cpu|cuda]

SHAPE is a folder with a config.json, such as benchmarks/llama-3.1-8b. Without --device, the file is only written.
Times are wall-clock through `LLM.generate`. Each figure is the best of the rounds, in tokens a second.
"""

import argparse
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import tenon
from tenon._bench.engine_cases import NO_DRAFTS, Decode, Prefill, generator_of

# Where a block has its float16 scales, and a value for them that gives weights of about 0.02.
SCALES = {
    "Q4_0": {0: 4e-3},
    "Q8_0": {0: 3e-4},
    "Q4_K": {0: 1e-4, 2: 7.5e-4},
    "Q5_K": {0: 5e-5, 2: 7.75e-4},
    "Q6_K": {208: 1.5e-5},
    "IQ4_XS": {0: 1.5e-5},
}
MIXTURES = ["Q4_K_M", "Q5_K_M", *SCALES]
CASES: dict[str, list[Decode | Prefill]] = {
    "cpu": [Decode(1, 256), Prefill(512)],
    "cuda": [Decode(1, 256), Decode(8, 256), Decode(32, 256), Decode(128, 64), Prefill(512), Prefill(4096)],
}


def type_in(mixture: str, name: str, layer: int, layers: int) -> str:
    """As llama-quantize chooses: Q6_K for the head, and in an M mixture for two matrices of half the layers."""
    is_finer = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    if name == "output" and mixture != "Q8_0":
        return "Q6_K"
    if mixture.endswith("_M") and is_finer and name.startswith(("attn_v", "ffn_down")):
        return "Q6_K"
    return mixture.removesuffix("_M")


@functools.cache
def random_blocks(kind: str, count: int) -> np.ndarray:
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = np.random.default_rng(0).integers(0, 256, (10007, size), dtype=np.uint8)
    for place, scale in SCALES[kind].items():
        blocks[:, place : place + 2] = np.array([scale], np.float16).view(np.uint8)
    return np.resize(blocks, (count, size))


def tensors_of(c: dict[str, Any], mixture: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    hidden, layers, dim = c["hidden_size"], c["num_hidden_layers"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * dim, c["num_key_value_heads"] * dim
    head = type_in(mixture, "output", 0, layers)
    yield "token_embd", (c["vocab_size"], hidden), head if c["tie_word_embeddings"] else mixture.removesuffix("_M")
    if not c["tie_word_embeddings"]:
        yield "output", (c["vocab_size"], hidden), head
    yield "output_norm", (hidden,), "F32"

    matrices: dict[str, tuple[int, ...]] = {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
    matrices |= {"attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    floats: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    if c["model_type"] != "llama":
        floats |= {"attn_q_norm": (dim,), "attn_k_norm": (dim,)}
    stack: tuple[int, ...] = ()
    suffix, inner = "", c["intermediate_size"]
    if "num_experts" in c:
        stack, suffix, inner = (c["num_experts"],), "_exps", c["moe_intermediate_size"]
        floats["ffn_gate_inp"] = (*stack, hidden)
    matrices |= dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (*stack, inner, hidden))
    matrices[f"ffn_down{suffix}"] = (*stack, hidden, inner)
    for layer in range(layers):
        for name, shape in (matrices | floats).items():
            yield f"blk.{layer}.{name}", shape, "F32" if name in floats else type_in(mixture, name, layer, layers)


def write(c: dict[str, Any], mixture: str, file: Path) -> None:
    c = {"head_dim": c["hidden_size"] // c["num_attention_heads"]} | c
    writer = gguf.GGUFWriter(file, c["model_type"].replace("_", ""))
    writer.add_context_length(c["max_position_embeddings"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_key_length(c["head_dim"])
    writer.add_value_length(c["head_dim"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_rope_freq_base(c["rope_theta"])
    writer.add_vocab_size(c["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    if "num_experts" in c:
        writer.add_expert_count(c["num_experts"])
        writer.add_expert_used_count(c["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(c["moe_intermediate_size"])

    random = np.random.default_rng(0)
    for name, shape, kind in tensors_of(c, mixture):
        ggml_type = gguf.GGMLQuantizationType[kind]
        if kind == "F32":
            values = (np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)).astype(np.float32)
        else:
            count = math.prod(shape) // gguf.GGML_QUANT_SIZES[ggml_type][0]
            values = random_blocks(kind, count).reshape(*shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", values, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--mixture", choices=MIXTURES, default="Q4_K_M")
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--device", choices=CASES)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    config = json.loads((options.shape / "config.json").read_text())
    write(config | ({"num_hidden_layers": options.layers} if options.layers else {}), options.mixture, options.file)
    if options.device is None:
        return
    settings = {"skip_tokenizer_init": True, "max_model_len": 8192, "speculative_config": NO_DRAFTS}
    engine = generator_of(tenon.LLM(str(options.file), device=options.device, **settings))
    for case in CASES[options.device]:
        print(case, f"{max(case.measure(engine) for _ in range(options.rounds)):.1f}", flush=True)


if __name__ == "__main__":
    main()
