"""Seeded models with the widths of real ones, which only a GPU is quick enough to judge."""

import pytest
import torch
import transformers

from support import ROOT, generate, open_llm, random_prompts, seeded_model


def save_shape(tmp_path_factory, shape, **changes):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    folder = tmp_path_factory.mktemp(shape)
    config = transformers.AutoConfig.from_pretrained(
        ROOT / "benchmarks" / shape, bos_token_id=None, eos_token_id=None, **changes
    )
    with torch.device("cuda"):
        seeded_model(config, deviation=0.02).bfloat16().save_pretrained(folder)
    return folder


def generate_at_batch(folder, dtype, batch, vocab_size):
    """Each batch size has kernels of its own."""
    llm = open_llm(folder, "cuda", dtype=dtype, skip_tokenizer_init=True, max_num_seqs=batch, max_model_len=512)
    count = max(batch, 20)
    prompts = random_prompts(*(20 + 6000 // count * i // count for i in range(count)), vocab_size=vocab_size)
    return generate(llm, prompts, 2560 // count)
