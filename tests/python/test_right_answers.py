"""Tenon's numbers against Transformers'."""

import pytest
import transformers

from real_widths import generate_at_batch, save_shape
from support import (
    ROOT,
    all_tokens,
    assert_right_in_float32,
    assert_right_in_half,
    generate,
    judge_greedy,
    judge_logprobs,
    open_judge,
    open_llm,
    random_prompts,
)

QUESTIONS = ["How are you", "Explain why the sky is blue.", "Write a Python function that merges two sorted lists."]
HALF_DTYPES = ["bfloat16", "float16"]


@pytest.mark.parametrize(("block_size", "step_tokens"), [(16, 512), (48, 37), (256, 512)])
def test_float32_agrees_in_prefill_and_in_decode_across_page_edges(any_checkpoint, device, block_size, step_tokens):
    llm = open_llm(any_checkpoint, device, block_size=block_size, max_num_batched_tokens=step_tokens)
    assert_right_in_float32(open_judge(any_checkpoint), generate(llm, random_prompts(1, 15, 16, 17, 47, 230), 64))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("batch", [1, 20])
def test_half_types_err_no_more_than_transformers(any_checkpoint, device, dtype, batch):
    llm = open_llm(any_checkpoint, device, dtype=dtype, max_num_seqs=batch)
    assert_right_in_half(any_checkpoint, device, dtype, generate(llm, random_prompts(*range(20, 120, 5)), 70))


def test_top_logprobs_and_ranks_agree(checkpoint, device):
    (result,) = generate(open_llm(checkpoint, device), random_prompts(140), logprobs=3, prompt_logprobs=3)
    tokens = all_tokens(result)
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    for entry, token, expected in zip(entries, tokens[1:], judge_logprobs(open_judge(checkpoint), tokens), strict=True):
        assert set(entry) == {token, *expected.topk(3).indices.tolist()}
        for candidate, reported in entry.items():
            assert reported.logprob == pytest.approx(expected[candidate].item(), abs=1e-3)
            margin = expected - expected[candidate]
            assert (margin > 1e-4).sum() < reported.rank <= (margin > -1e-4).sum()


@pytest.fixture(scope="module")
def conversations(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    return [{"prompt_token_ids": prompt} for prompt in ids]


def test_a_real_model_gives_the_same_64_tokens_in_float32(real_model, conversations, device):
    results = generate(open_llm(real_model, device, dtype="float32"), conversations, 64)
    judge = open_judge(real_model)
    for result in results:
        assert result.outputs[0].token_ids == judge_greedy(judge, result.prompt_token_ids, 64)
    assert_right_in_float32(judge, results)


def test_a_real_model_in_bfloat16_errs_no_more_than_transformers(real_model, device):
    llm = open_llm(real_model, device, dtype="bfloat16")
    text = (ROOT / "LICENSE").read_text() + (ROOT / "tests/released/abi_1.c").read_text()  # Neither changes.
    prompts = [text[start : start + 600] for start in range(0, 12 * 280, 280)]
    assert_right_in_half(real_model, device, "bfloat16", generate(llm, prompts, 64))


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return save_shape(tmp_path_factory, "qwen3-0.6b")


def test_the_qwen3_shape_gives_the_same_64_tokens_in_float32_on_cuda(full_size):
    llm = open_llm(full_size, "cuda", dtype="float32", skip_tokenizer_init=True)
    results = generate(llm, random_prompts(5, 100, 300, vocab_size=150_000), 64)
    judge = open_judge(full_size, "cuda")
    for result in results:
        assert result.outputs[0].token_ids == judge_greedy(judge, result.prompt_token_ids, 64)
    assert_right_in_float32(judge, results)


def assert_right_at_batch(folder, dtype, batch, vocab_size):
    assert_right_in_half(folder, "cuda", dtype, generate_at_batch(folder, dtype, batch, vocab_size))


@pytest.mark.parametrize(("dtype", "batch"), [(dtype, batch) for dtype in HALF_DTYPES for batch in (1, 8, 32, 128)])
def test_the_qwen3_shape_errs_no_more_than_transformers_on_cuda(full_size, dtype, batch):
    assert_right_at_batch(full_size, dtype, batch, 150_000)


@pytest.fixture(scope="module")
def full_width_moe(tmp_path_factory):
    return save_shape(tmp_path_factory, "qwen3-30b-a3b", num_hidden_layers=2, vocab_size=20_000)


@pytest.fixture(scope="module")
def full_width_llama(tmp_path_factory):
    return save_shape(tmp_path_factory, "llama-3.1-8b", num_hidden_layers=2, vocab_size=20_000)


@pytest.mark.parametrize("batch", [1, 32, 128])
def test_the_qwen3_moe_shape_errs_no_more_than_transformers_on_cuda(full_width_moe, batch):
    assert_right_at_batch(full_width_moe, "bfloat16", batch, 20_000)


@pytest.mark.parametrize("batch", [1, 2, 32, 128])
def test_the_llama_shape_errs_no_more_than_transformers_on_cuda(full_width_llama, batch):
    assert_right_at_batch(full_width_llama, "bfloat16", batch, 20_000)


def test_a_deep_product_with_a_bias_and_a_ragged_last_block_on_cuda(tmp_path_factory):
    small = {"num_hidden_layers": 2, "vocab_size": 20_000, "intermediate_size": 1024}
    folder = save_shape(tmp_path_factory, "llama-3.1-8b", num_key_value_heads=4, attention_bias=True, **small)
    assert_right_at_batch(folder, "bfloat16", 2, 20_000)
