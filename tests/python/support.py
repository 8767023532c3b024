"""Small checkpoints, and Transformers as the judge of what Tenon makes of them."""

import json
import random
import subprocess
import sys
from pathlib import Path

import hypothesis
import tokenizers
import torch
import transformers

import tenon

ROOT = Path(__file__).parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 300
BOS, EOS, END_OF_TURN = 256, 257, 258
QUICK = hypothesis.settings(
    derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck), database=None
)

CHAT_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {{- message.role + ': ' + message.content + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}assistant: {% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

YARN_ROPE = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 150}
# Rounding flips a near tie between two experts in any program. With many chosen, as in real models, the last one
# weighs little. With few, a handful of flips would decide the mean error of a half type, for us or against us.
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 12, "moe_intermediate_size": 24}

FAMILIES = {
    "llama": (transformers.LlamaConfig, {"num_attention_heads": 6, "attention_bias": True, "mlp_bias": True}),
    "llama3": (transformers.LlamaConfig, {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": (transformers.Qwen2Config, {"num_attention_heads": 3, "num_key_value_heads": 1}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 128, "tie_word_embeddings": True}),
    "mistral": (transformers.MistralConfig, {"sliding_window": 40, "rope_parameters": YARN_ROPE}),
    "qwen3_moe": (transformers.Qwen3MoeConfig, EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": True}),
}


def seeded_model(config, deviation):
    """Every parameter is random, since Transformers' zero biases and unit norms would hide faults."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(*((1, 0.1) if name.endswith("norm.weight") else (0, deviation)))
            parameter.copy_(parameter.bfloat16())  # So that every dtype starts from the same weights.
    return model


def save_checkpoint(folder, family, **changes):
    config_class, settings = FAMILIES[family]
    common = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 192,
        "intermediate_size": 328,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 600,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    model = seeded_model(config_class(**common | settings | changes), deviation=0.08)
    model.save_pretrained(folder, max_shard_size="1MB" if family == "qwen2" else "1GB")
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder):
    """A token for each byte. Like Llama's, both its template and its post-processor write the start token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|end|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def edit_json(path, **changes):
    """None removes a key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if changes.get(key, 0) is not None}))


def random_prompts(*lengths, vocab_size=VOCAB_SIZE):
    generator = random.Random(sum(lengths))
    return [{"prompt_token_ids": generator.choices(range(vocab_size), k=length)} for length in lengths]


def open_llm(model, device="cpu", **options):
    return tenon.LLM(model, **{"device": device, "strict": True, "max_num_seqs": 32, "max_model_len": 600} | options)


def generate(llm, prompts, max_tokens=8, **settings):
    """Greedy, with the log-probability of every token."""
    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    return llm.generate(prompts, tenon.SamplingParams(max_tokens=max_tokens, **defaults | settings), use_tqdm=False)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def all_tokens(result):
    return result.prompt_token_ids + result.outputs[0].token_ids


def scores(result):
    """Tenon's log-probability of each token after the first: by prefill in the prompt, then by decode."""
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return torch.tensor([entry[token].logprob for entry, token in zip(entries, all_tokens(result)[1:], strict=True)])


def open_judge(model, device="cpu", dtype="float32"):
    return with_softcap(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))).to(
        device
    )


def with_softcap(judge):
    if getattr(judge.config, "attn_logit_softcapping", None):
        judge.set_attn_implementation("eager")  # Older releases choose SDPA, which ignores the cap.
    return judge


@torch.no_grad()
def judge_logprobs(judge, tokens):
    """The distribution after each token but the last."""
    return judge(torch.tensor([tokens], device=judge.device)).logits[0, :-1].float().log_softmax(-1)


def judge_scores(judge, tokens):
    return judge_logprobs(judge, tokens)[range(len(tokens) - 1), tokens[1:]].cpu()


def judge_greedy(judge, prompt, count):
    judge.generation_config = transformers.GenerationConfig()  # No end token, and no sampling.
    ids = torch.tensor([prompt], device=judge.device)
    tokens = judge.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, min_new_tokens=0)
    return tokens[0, len(prompt) :].tolist()


def assert_right_in_float32(judge, results):
    for result in results:
        tokens = all_tokens(result)
        generated = result.outputs[0].token_ids
        assert judge_logprobs(judge, tokens)[-len(generated) :].argmax(-1).tolist() == generated
        torch.testing.assert_close(scores(result), judge_scores(judge, tokens), atol=1e-3, rtol=0)


def assert_right_in_half(model, device, dtype, results):
    """The mean error against float32 is at most 1.1 times that of Transformers in the same dtype."""

    def judged(judge_dtype):
        judge = open_judge(model, device, judge_dtype)
        return torch.cat([judge_scores(judge, all_tokens(result)) for result in results])

    truth = judged("float32")
    assert len(truth) >= 2000
    ours = (torch.cat([scores(result) for result in results]) - truth).abs().mean()
    theirs = (judged(dtype) - truth).abs().mean()
    print(f"{dtype} on {device}, {len(truth)} tokens: error {ours:.5f}, Transformers {theirs:.5f}")
    assert 0 < ours <= 1.1 * theirs


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def run_cli(*arguments, **options):
    return run_tenon("generate", *arguments, check=False, **options)


def run_tenon(*arguments, check=True, **options):
    command = [sys.executable, "-m", "tenon", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=900, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def slots_in_trace(path, phase=None):
    """For each canonical operator that ran, the slots that ran it."""
    slots = {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "X" and phase in (None, event["cat"]):
            for op in event["args"].get("parts", [event["args"]["op"]]):
                slots.setdefault(op, set()).add(event["args"]["slot"])
    return slots
