"""Under `deterministic`, a request's tokens and log-probabilities are the same bits whatever else happens."""

import json
import os
import random

import pytest
import torch

import tenon
from support import ROOT, all_tokens, generate, open_llm, random_prompts, scores

QWEN3 = json.loads((ROOT / "benchmarks/qwen3-0.6b/config.json").read_text()) | {
    "num_hidden_layers": 2,
    "vocab_size": 3000,
}
# Qwen3-30B-A3B's widths, with fewer experts.
EXPERTS = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048, "num_experts": 16}
EXPERTS |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
HYBRID = json.loads((ROOT / "benchmarks/qwen3.5-0.8b/config.json").read_text())["text_config"] | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "vocab_size": 3000,
}
GEMMA = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
NARROW = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 40, "head_dim": 32}
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "head_dim": 32}
# Each kind's config, and the widths that make it quick on a CPU.
KINDS = {
    "dense": (QWEN3, NARROW),
    "moe": (QWEN3 | EXPERTS, NARROW),
    "fp8": (QWEN3 | {"quantization_config": FP8}, WHOLE_GROUPS),
    "int4-moe": (QWEN3 | EXPERTS | {"quantization_config": INT4}, WHOLE_GROUPS),
    "hybrid": (HYBRID, NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}),
}
SEEDED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 7}


def opener(folder, config, device, dtype):
    (folder / "config.json").write_text(json.dumps(config))
    common = {"dtype": dtype, "load_format": "dummy", "skip_tokenizer_init": True, "deterministic": True}
    return lambda **limits: open_llm(folder, device, **common | limits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_bits_depend_on_neither_batch_nor_chunk_nor_page_nor_phase(tmp_path, device, dtype):
    open_engine = opener(tmp_path, QWEN3, device, dtype)
    prompt, *others = random_prompts(150, *range(3, 22))
    llm = open_engine()
    (alone,) = generate(llm, prompt, 50)

    (rescored,) = generate(llm, {"prompt_token_ids": all_tokens(alone)[:-1]}, 1)
    assert torch.equal(scores(rescored), scores(alone))
    llm = open_engine(block_size=48, max_num_batched_tokens=41)
    for company in (others[:1], others[:10], others):
        assert torch.equal(scores(generate(llm, [*company, prompt], 50)[-1]), scores(alone))


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_the_default_on_a_cpu_and_on_hopper(tmp_path, device, kind):
    config, narrow = KINDS[kind]
    open_engine = opener(tmp_path, config | (narrow if device == "cpu" else {}), device, "bfloat16")
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0) and "TENON_KERNELS" not in os.environ
    if device == "cpu" or is_hopper:
        # A GPU's fastest delta rule is not invariant.
        assert open_engine(deterministic=None).deterministic == (device == "cpu" or kind != "hybrid")
    assert open_engine().deterministic
    assert not open_engine(deterministic=False).deterministic


@pytest.mark.parametrize("kind", KINDS)
def test_random_mixes_give_one_result(tmp_path, device, kind):
    """200 mixes at real widths on a GPU. A CPU runs fewer, of a narrow model."""
    is_gpu = device != "cpu"
    config, narrow = KINDS[kind]
    open_engine = opener(tmp_path, config | ({} if is_gpu else narrow), device, "bfloat16")
    draw = random.Random(0)
    (prompt,) = random_prompts(137)
    common = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}
    watched = [tenon.SamplingParams(**common, temperature=0), tenon.SamplingParams(**common, **SEEDED)]
    expected = [open_engine().generate(prompt, params, use_tqdm=False)[0].outputs for params in watched]
    assert expected[0] != expected[1]
    cached, preempted = set(), set()
    for engine in range(20 if is_gpu else 4):
        is_tight = engine % 2 == 0  # The pool then holds one sequence of the greatest length.
        page, length = [16, 256, 48, 32][engine % 4], draw.choice([200, 300] if is_tight else [300, 512, 2048])
        llm = open_engine(
            block_size=page,
            max_model_len=length,
            num_kv_blocks=-(-length // page) if is_tight else None,
            max_num_batched_tokens=draw.choice([23, 64, 200, 4096]),
            max_num_seqs=draw.choice([9, 23]),
            enable_prefix_caching=engine % 4 != 3,
        )
        for _ in range(10 if is_gpu else 4):
            requests = [
                (
                    {"prompt_token_ids": [*prompt["prompt_token_ids"][: draw.randrange(137)], draw.randrange(3000)]},
                    tenon.SamplingParams(
                        max_tokens=draw.randint(1, 60), temperature=draw.choice([0, 1]), ignore_eos=True
                    ),
                )
                for _ in range(draw.choice([0, 1, 7, 30]))
            ] + [(prompt, params) for params in watched]
            draw.shuffle(requests)
            results = llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)
            for (_, params), result in zip(requests, results, strict=True):
                if params in watched:
                    assert result.outputs == expected[watched.index(params)]
                    cached.add(result.num_cached_tokens > 0)
        preempted.add(llm._engine.stats().num_preemptions > 0)
    assert cached == preempted == {False, True}


@pytest.mark.parametrize("kind", [*KINDS, "gemma"])
def test_dropping_the_tokens_that_the_head_does_not_read_changes_no_bit(tmp_path, device, kind):
    """A step that scores a prompt keeps them all. With 100 tokens a step, later prompts join earlier ones' decodes."""
    config, narrow = KINDS.get(kind, (QWEN3 | GEMMA, NARROW))
    open_engine = opener(tmp_path, config | narrow, device, "bfloat16")
    llm = open_engine(max_num_batched_tokens=100, enable_prefix_caching=False, trace=tmp_path / "trace.json")
    prompts = random_prompts(70, 5, 1, 130, 40)

    def gathers_in_last_layer():
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        return sum(event["name"] == "index_select" and event["args"]["layer"] == 1 for event in events)

    kept = [generate(llm, prompt)[0].outputs for prompt in prompts]
    assert gathers_in_last_layer() == 0
    assert [result.outputs for result in generate(llm, prompts, prompt_logprobs=None)] == kept
    assert gathers_in_last_layer() > 0


def test_a_greedy_prompt_alone_and_eight_times_at_once(checkpoint, device):
    llm = open_llm(checkpoint, device, dtype="bfloat16", deterministic=True, enable_prefix_caching=False)
    (alone,) = generate(llm, random_prompts(30), 128)
    assert [result.outputs for result in generate(llm, random_prompts(30) * 8, 128)] == [alone.outputs] * 8


def test_a_seeded_request_cold_warm_and_uncached(checkpoint, device):
    results = []
    for caching in (True, False):
        llm = open_llm(checkpoint, device, dtype="bfloat16", deterministic=True, enable_prefix_caching=caching)
        results += [generate(llm, random_prompts(100), 30, **SEEDED, prompt_logprobs=None)[0] for _ in range(3)]
    assert [result.num_cached_tokens for result in results] == [0, 96, 96, 0, 0, 0]
    assert all(result.outputs == results[0].outputs for result in results)


def test_a_selected_provider_that_is_not_invariant_is_refused_by_name(checkpoint):
    for promise in (True, False):
        register = tenon.provider("fused_add_rms_norm", name="by_batch", device="cpu", batch_invariant=promise)
        register(lambda *arguments: tenon.ops.fused_add_rms_norm(*arguments, provider="native"))
        selection = {"fused_add_rms_norm": {"implementations": ["native", "by_batch"], "prefer": "by_batch"}}
        by_default = open_llm(checkpoint, ops=selection)
        assert generate(by_default, random_prompts(3))
        assert not by_default.deterministic  # Two invariant providers need not agree with each other.
        if promise:
            assert generate(open_llm(checkpoint, ops=selection, deterministic=True), random_prompts(3))
        else:
            with pytest.raises(ValueError, match="rms_norm: ops selects the provider 'by_batch', which is not batch"):
                open_llm(checkpoint, ops=selection, deterministic=True)


def test_the_default_yields_to_a_provider_that_only_some_requests_call(checkpoint):
    tenon.provider("copy_", name="unpromised", device="cpu")(lambda *given: tenon.ops.copy_(*given, provider="native"))
    llm = open_llm(checkpoint, ops={"copy_": {"implementations": ["unpromised"]}})
    assert not llm.deterministic
    form = tenon.StructuredOutputsParams(choice=["a", "b"])
    assert generate(llm, "ab", structured_outputs=form, ignore_eos=False)[0].outputs[0].text in form.choice
