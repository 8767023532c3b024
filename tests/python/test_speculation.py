"""Drafts change how many steps an answer takes, and nothing else."""

import functools
import json
import random
import re

import pytest

import tenon
from gemmas import save_gemma
from gguf_files import write_gguf
from hybrids import save_hybrid
from mtp_heads import MtpHead
from quantized_checkpoints import SCHEMES, W8A8, quantize
from serving import Server
from support import (
    VOCAB_SIZE,
    edit_json,
    generate,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    save_checkpoint,
)

OFF = {"num_speculative_tokens": 0}
# So that what is drafted does not depend on timing.
FIXED = {"num_speculative_tokens_per_batch_size": [(1, 2, 5), (3, 32, 2)]}
# A GPU queues the first decode before the prompt's token is known, so drafts from the host start one token later.
UNDRAFTED = {"cpu": 1, "cuda": 2}
FEW_TOKENS = [5, 64, 65, 200]
FAVOUR_FEW = dict.fromkeys(FEW_TOKENS, 100)


def varied_requests(seed):
    """Most choose among a few tokens, so that drafts are often right."""
    generator = random.Random(seed)
    extras = [
        {},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.5},
        {"n": 3, "top_k": 3, "top_p": 0.9, "temperature": 1},
        {"stop_token_ids": [200], "min_tokens": 15, "ignore_eos": False},
        {"stop": ["aba", "bbb"], "min_tokens": 5},
        {"logprobs": 3, "prompt_logprobs": 1},
        {"structured_outputs": tenon.StructuredOutputsParams(regex=r"(a{2,4}b&){5,9}"), "ignore_eos": False},
        {"structured_outputs": tenon.StructuredOutputsParams(regex=r"[ab]+c"), "frequency_penalty": 0.1},
        {"logit_bias": None},
    ]
    prompts, params = [], []
    for extra in extras:
        prompts.append({"prompt_token_ids": generator.choices(FEW_TOKENS, k=generator.randint(1, 70))})
        common = {"max_tokens": generator.randint(30, 70), "temperature": generator.choice([0, 0.6]), "logprobs": 0}
        common |= {"seed": generator.randrange(99), "logit_bias": FAVOUR_FEW, "ignore_eos": True}
        params.append(tenon.SamplingParams(**common | extra))
    return prompts, params


def assert_drafts_change_nothing(model, device, config=FIXED, **options):
    """Together in a small pool, and then each alone from the prefix cache. Returns the share of right drafts."""
    options = {"deterministic": True, "max_model_len": 160, "num_kv_blocks": 14} | options
    plain, drafting = (open_llm(model, device, speculative_config=each, **options) for each in (OFF, config))
    prompts, params = varied_requests(seed=len(config))
    expected = [result.outputs for result in plain.generate(prompts, params, use_tqdm=False)]
    assert [result.outputs for result in drafting.generate(prompts, params, use_tqdm=False)] == expected
    for prompt, settings, outputs in zip(prompts, params, expected, strict=True):
        assert drafting.generate(prompt, settings, use_tqdm=False)[0].outputs == outputs
    stats = drafting._engine.stats()
    assert plain._engine.stats().num_draft_tokens == 0
    assert stats.num_preemptions > 0
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens
    return stats.num_accepted_tokens / stats.num_draft_tokens


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    @functools.cache
    def save(form):
        folder = save_hybrid(tmp_path_factory.mktemp(form), form)
        judge = open_judge(folder)
        head = MtpHead(judge.model)
        head.add_to(folder)
        return folder, judge, head

    return save


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe"])
def test_lookup_changes_no_bit(checkpoints, device, family, dtype):
    assert_drafts_change_nothing(checkpoints(family), device, dtype=dtype)


@pytest.mark.parametrize("kind", ["2", "4-e"])
def test_lookup_changes_no_bit_under_windows_and_shared_keys(tmp_path, device, kind):
    assert_drafts_change_nothing(save_gemma(tmp_path, kind), device, dtype="bfloat16")


@pytest.mark.parametrize("scheme", ["awq", next(iter(W8A8)), "gguf"])
def test_lookup_changes_no_bit_of_a_quantised_model(tmp_path, device, scheme):
    source = save_checkpoint(tmp_path / "plain", "qwen3", hidden_size=256, intermediate_size=256)
    if scheme == "gguf":
        write_gguf(source, model := tmp_path / "m.gguf", lambda name: "Q8_0" if "_proj" in name else "F32")
    else:
        model = quantize(source, tmp_path / "quantised", SCHEMES[scheme]).folder
    assert_drafts_change_nothing(model, device, dtype="bfloat16", tokenizer=source)


@pytest.mark.parametrize("method", ["ngram", "mtp"])
@pytest.mark.parametrize("form", ["qwen3_5", "qwen3_5_moe_text"])
def test_drafts_change_no_bit_of_a_hybrid(with_mtp, device, form, method):
    config = FIXED | {"method": method}
    assert_drafts_change_nothing(with_mtp(form)[0], device, config, dtype="bfloat16", max_num_batched_tokens=40)


def test_mtp_changes_no_bit_of_a_quantised_model_with_a_float8_cache(with_mtp, tmp_path, device):
    model = quantize(with_mtp("qwen3_5_text")[0], tmp_path, SCHEMES["fp8-channel"]).folder
    assert_drafts_change_nothing(model, device, FIXED | {"method": "mtp"}, dtype="bfloat16", kv_cache_dtype="fp8")


@pytest.mark.parametrize("method", ["ngram", "mtp", "draft_model"])
def test_drafts_change_no_bit_of_several_ranks(with_mtp, checkpoint, method):
    config = FIXED | {"method": method, "model": checkpoint if method == "draft_model" else None}
    assert_drafts_change_nothing(with_mtp("qwen3_5")[0], "cpu", config, tensor_parallel_size=2)


def test_a_drafter_of_any_family_changes_no_bit(checkpoint, with_mtp, device):
    assert_drafts_change_nothing(checkpoint, device, FIXED | {"model": with_mtp("qwen3_5")[0]})


def test_a_drafter_draws_with_the_noise_of_its_target(checkpoint, device):
    llm = open_llm(checkpoint, device, deterministic=True, speculative_config=FIXED | {"model": checkpoint})
    generate(llm, random_prompts(9, 40), UNDRAFTED[device] + 60, temperature=1.5, top_p=0.95, repetition_penalty=1.2)
    stats = llm._engine.stats()
    assert stats.num_accepted_tokens == stats.num_draft_tokens == 100


@pytest.mark.parametrize("form", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_mtp_drafts_what_its_layers_in_transformers_do(with_mtp, device, form):
    """The drafts show in how many were right."""
    folder, judge, head = with_mtp(form)
    config = {"method": "qwen3_5_mtp", "num_speculative_tokens_per_batch_size": [(1, 1, 3)]}
    llm = open_llm(folder, device, dtype="float32", speculative_config=config, max_num_batched_tokens=24)
    steps, runs = 0, []
    for prompt in random_prompts(1, 30, 75):
        (result,) = generate(llm, prompt, 60, logit_bias=FAVOUR_FEW, temperature=1, seed=steps, top_k=1)
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        known = len(result.prompt_token_ids) + 1
        while known + 4 <= len(tokens):
            drafts = head.drafts(judge, tokens[:known], 3, FEW_TOKENS)
            runs.append(max(count for count in range(4) if drafts[:count] == tokens[known : known + count]))
            known += 1 + runs[-1]
        stats, steps = llm._engine.stats(), len(runs)
        assert (stats.num_verifications, stats.num_accepted_tokens) == (steps, sum(runs))
    assert {0, 1, 2} <= set(runs)


def test_lookup_is_the_default_only_where_it_can_change_nothing(checkpoint, device):
    def drafts(**options):
        llm = open_llm(checkpoint, device, **options)
        generate(llm, random_prompts(9), 200, logit_bias={7: 100})
        return llm._engine.stats().num_accepted_tokens > 0

    assert drafts() == (device == "cpu")
    assert drafts(deterministic=True)
    assert not drafts(deterministic=False)
    assert not drafts(deterministic=True, speculative_config=OFF)
    assert not drafts(ops={"linear": {"implementations": ["reference"]}}, strict=False)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("ngram", "speculative_config must be a dict"),
        ({"method": "eagle3"}, "ngram, draft_model or mtp, got 'eagle3'"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "mtp", "model": "."}, "takes no model"),
        ({"method": "mtp"}, "needs a drafting head, which qwen3 has not"),
        ({"method": "mtp", "prompt_lookup_max": 3}, "only for the method ngram"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min must be 1 to 3"),
        ({"num_speculative_tokens": 65}, "num_speculative_tokens must be 0 to 64"),
        ({"num_speculative_tokens": "3"}, "num_speculative_tokens has the wrong type"),
        ({"num_speculative_tokens_per_batch_size": [(2, 4, 1)]}, "start at 1"),
        ({"num_speculative_tokens_per_batch_size": [(1, 4, 100)]}, "per_batch_size must be 0 to"),
        ({"num_speculative_tokens_per_batch_size": [(1, 4, 1), (4, 5, 1)]}, "do not overlap"),
        ({"draft_tensor_parallel_size": 2, "tree": 1}, "does not support draft_tensor_parallel_size, tree"),
        ({"model": "/no/drafter"}, "/no/drafter does not exist"),
    ],
)
def test_a_bad_config_is_refused_by_name(checkpoint, config, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        open_llm(checkpoint, speculative_config=config)


def test_a_fixed_count_is_cut_to_what_a_step_holds(checkpoint):
    def num_drafts(count):
        config = {"num_speculative_tokens_per_batch_size": [(1, 1, count)]}
        llm = open_llm(checkpoint, speculative_config=config, max_num_batched_tokens=6)
        generate(llm, random_prompts(3), 50, logit_bias={5: 100})
        return llm._engine.stats().num_draft_tokens

    assert num_drafts(10) == num_drafts(5) > 0


def test_a_drafter_that_does_not_fit_is_refused_by_name(checkpoint, editable, tmp_path):
    larger = save_checkpoint(tmp_path / "larger", "llama", vocab_size=VOCAB_SIZE + 20)
    with pytest.raises(ValueError, match="larger has a vocabulary of 320 tokens, but the target's has 300"):
        open_llm(checkpoint, speculative_config={"model": larger})
    model = json.loads((editable / "tokenizer.json").read_text())["model"]
    model["vocab"]["a"], model["vocab"]["b"] = model["vocab"]["b"], model["vocab"]["a"]
    edit_json(editable / "tokenizer.json", model=model)
    with pytest.raises(ValueError, match="has another id than the target for 'a'"):
        open_llm(checkpoint, speculative_config={"model": editable})
    with pytest.raises(ValueError, match="needs the tensors under mtp"):
        open_llm(save_hybrid(tmp_path / "bare", "qwen3_5"), speculative_config={"method": "mtp"})


def test_a_drafter_with_a_shorter_context_stops_drafting_at_its_end(checkpoint, editable):
    edit_json(editable / "config.json", max_position_embeddings=40)
    llm = open_llm(checkpoint, speculative_config=FIXED | {"model": editable})
    assert len(generate(llm, random_prompts(9), 80)[0].outputs[0].token_ids) == 80
    assert llm._engine.stats().num_accepted_tokens == 25


def test_a_drafter_with_a_longer_context_takes_only_the_targets(checkpoint, editable, caplog):
    edit_json(editable / "config.json", max_position_embeddings=1 << 24)
    llm = open_llm(checkpoint, max_model_len=40, speculative_config=FIXED | {"model": editable})
    generate(llm, random_prompts(9), 31)
    assert (llm._engine.stats().num_accepted_tokens, caplog.text) == (25, "")


def test_the_command_and_the_server_show_what_was_accepted(checkpoint):
    flags = ["-sc", json.dumps(FIXED | {"model": str(checkpoint)})]
    done = run_tenon("generate", checkpoint, "--device=cpu", "--max-tokens=19", "--ignore-eos", *flags)
    assert "6.0 tokens in each of 3 steps with drafts" in done.stderr
    with Server(checkpoint, *flags) as server:
        server.request("/v1/completions", {"prompt": "a", "max_tokens": 19, "ignore_eos": True})
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [server.metrics()[f"spec_decode_num_{name}_total"] for name in names] == [3, 15, 15]
