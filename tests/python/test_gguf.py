"""GGUF files against Transformers, on the weights that the gguf package says they hold."""

import functools
import json
import random
import shutil
import struct
import zlib

import gguf
import pytest
import torch

import tenon
from checkpoint_edits import fingerprint
from gemmas import FULL, SLIDING, save_gemma
from gguf_files import BLOCKS, TYPES, random_blocks, write_gguf
from hybrids import save_hybrid
from support import (
    YARN_ROPE,
    all_tokens,
    assert_right_in_float32,
    generate,
    judge_scores,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    save_checkpoint,
    scores,
)
from tenon import ops

# Rows are whole blocks, also on two ranks.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 128}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
TWO_LAYERS = SIZES | {"num_hidden_layers": 2}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL], "query_pre_attn_scalar": 128}
SAVERS = {
    "llama": lambda folder: save_checkpoint(folder, "llama", **TWO_LAYERS),
    "llama3": lambda folder: save_checkpoint(folder, "llama3", **TWO_LAYERS),
    "qwen2": lambda folder: save_checkpoint(folder, "qwen2", **TWO_LAYERS | {"head_dim": 64}),
    "qwen3": lambda folder: save_checkpoint(folder, "qwen3", **TWO_LAYERS, rope_parameters=YARN_ROPE),
    "qwen3moe": lambda folder: save_checkpoint(folder, "qwen3_moe", **TWO_LAYERS | MIXTURE, mlp_only_layers=[]),
    "qwen35": lambda folder: save_hybrid(folder, "qwen3_5_text", **SIZES | {"head_dim": 64}),
    "qwen35moe": lambda folder: save_hybrid(
        folder, "qwen3_5_moe_text", hidden_size=256, shared_expert_intermediate_size=256, **MIXTURE
    ),
    "gemma2": lambda folder: save_gemma(
        folder, "2", **TWO_LAYERS, layer_types=[SLIDING, FULL], query_pre_attn_scalar=128
    ),
    "gemma3": lambda folder: save_gemma(folder, "3", is_flat=True, **SIZES | GEMMA3),
    "gemma4": lambda folder: save_gemma(folder, "4-e", **SIZES, global_head_dim=256, hidden_size_per_layer_input=256),
    "gemma4-experts": lambda folder: save_gemma(
        folder, "4-experts", is_flat=True, **SIZES, global_head_dim=256, num_experts=4, top_k_experts=4,
        moe_intermediate_size=256,
    ),
}  # fmt: skip


def mixed(name):
    kinds = [*BLOCKS, "F16"]
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return functools.cache(lambda family: SAVERS[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def small(sources, tmp_path_factory):
    file = tmp_path_factory.mktemp("small") / "model.gguf"
    shutil.rmtree(write_gguf(sources("qwen3moe"), file, mixed))
    return file


@pytest.mark.parametrize("kind", BLOCKS)
def test_weights_are_exactly_those_of_the_gguf_package(kind, device):
    blocks = random_blocks(kind, (40, 512))
    expected = torch.tensor(gguf.dequantize(blocks.reshape(40, -1), TYPES[kind]))
    rows = ops.ggml_get_rows(torch.tensor(blocks, device=device), torch.arange(40, device=device), TYPES[kind].value)
    assert torch.equal(rows.cpu(), expected)

    # Whole numbers up to 127 lose nothing to int8.
    x = torch.randint(-127, 128, (3, 512), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32] = 127
    product = ops.ggml_mul_mat_a8(torch.tensor(blocks, device=device), x.to(device), TYPES[kind].value, 40)
    torch.testing.assert_close(product.cpu().double(), x.double() @ expected.double().T, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("family", SAVERS)
def test_a_file_of_floats_is_the_model_that_it_was_made_from(sources, tmp_path, family, device):
    write_gguf(sources(family), tmp_path / "model.gguf")
    results = generate(open_llm(tmp_path / "model.gguf", device), random_prompts(3, 90))
    assert_right_in_float32(open_judge(sources(family)), results)


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Rounds the input of every product as llama.cpp does on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            blocks = args[0].unflatten(-1, (-1, 32))
            step = blocks.abs().amax(-1, keepdim=True) / 127
            args = (((blocks / step).round() * step).flatten(-2), *args[1:])
        return function(*args, **kwargs or {})


def assert_errs_no_more_than_int8(file, judge_folder, device="cpu", **options):
    # Both errors are rounding noise. Over 300 tokens their ratio varies by up to a tenth, so this takes 2,000.
    results = generate(open_llm(file, device, dtype="float32", **options), random_prompts(*range(150, 163)), 4)
    judge = open_judge(judge_folder)
    judge.set_experts_implementation("eager")

    def judged():
        return torch.cat([judge_scores(judge, all_tokens(result)) for result in results])

    truth = judged()
    with RoundedInputs():
        theirs = (judged() - truth).abs().mean()
    assert 0 < (torch.cat([scores(result) for result in results]) - truth).abs().mean() <= 1.1 * theirs


@pytest.mark.parametrize("family", ["llama", "qwen3moe", "qwen35moe", "gemma4", "gemma4-experts"])
def test_types_mix_freely(sources, tmp_path, family, device):
    judge = write_gguf(sources(family), tmp_path / "model.gguf", mixed)
    assert_errs_no_more_than_int8(tmp_path / "model.gguf", judge, device)


@pytest.mark.parametrize("family", ["qwen3moe", "qwen35"])
def test_ranks_keep_blocks_whole(sources, tmp_path, family):
    judge = write_gguf(sources(family), tmp_path / "model.gguf", lambda name: "Q4_K" if "ffn" in name else "Q8_0")
    assert_errs_no_more_than_int8(tmp_path / "model.gguf", judge, tensor_parallel_size=2)


def test_ranks_that_would_cut_a_block_are_refused(sources, tmp_path):
    write_gguf(sources("qwen3"), tmp_path / "model.gguf", lambda name: "Q4_K")
    with pytest.raises(ValueError, match=r"128 inputs of .*o_proj.*fewer ranks"):
        open_llm(tmp_path / "model.gguf", tensor_parallel_size=4)


def test_bits_depend_on_neither_batch_nor_phase(small, device):
    llm = open_llm(small, device, deterministic=True)
    prompt, *others = random_prompts(70, *range(3, 12))
    (alone,) = generate(llm, prompt, 12)
    assert torch.equal(scores(generate(llm, {"prompt_token_ids": all_tokens(alone)[:-1]}, 1)[0]), scores(alone))
    for company in (others[:1], others):
        assert torch.equal(scores(generate(llm, [*company, prompt], 12)[-1]), scores(alone))


def test_a_folder_or_any_part_of_a_split_file_is_the_same_model(sources, small, tmp_path):
    write_gguf(sources("qwen3moe"), tmp_path / "model.gguf", mixed, split_max_tensors=10)
    (tmp_path / "mmproj-F16.gguf").write_text("for images")
    (tmp_path / "config.json").write_text("{}")
    first, second, _ = sorted(tmp_path.glob("model-*.gguf"))
    assert fingerprint(first) == fingerprint(second) == fingerprint(tmp_path) == fingerprint(small)
    second.unlink()
    with pytest.raises(ValueError, match=second.name):
        open_llm(first)
    shutil.copy(small, tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=f"several GGUF files.*{first.name}, other.gguf"):
        open_llm(tmp_path)


def test_the_template_the_end_tokens_and_the_sampling_come_from_the_file(sources, tmp_path):
    write_gguf(sources("qwen3"), tmp_path / "model.gguf", keys={"general.sampling.top_k": 7})
    llm = open_llm(tmp_path / "model.gguf")
    assert llm.get_default_sampling_params().top_k == 7
    for end in (257, 258):
        (result,) = llm.chat([{"role": "user", "content": "ab"}], tenon.SamplingParams(logit_bias={end: 100}))
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == ([256, 259, 258], [end])
    form = tenon.StructuredOutputsParams(choice=["yes", "no"])
    assert llm.generate("a", tenon.SamplingParams(structured_outputs=form))[0].outputs[0].text in form.choice


def test_the_commands_take_a_file(small):
    run_tenon("verify", small, "--device=cpu", "--max-tokens=2")
    calls = json.loads(run_tenon("explain", small, "--device=cpu", "--json").stdout)
    assert {"ggml_get_rows", "ggml_mul_mat_a8", "ggml_experts"} < {call["op"] for call in calls}
    assert scores(generate(open_llm(small, load_format="dummy"), random_prompts(9))[0]).isfinite().all()


def test_every_call_passes_verify(sources, tmp_path, device):
    write_gguf(sources("llama"), tmp_path / "model.gguf", lambda name: "Q6_K" if "attn_v" in name else "Q4_K")
    run_tenon("verify", tmp_path / "model.gguf", f"--device={device}", "--max-tokens=3", "--strict")


def with_type(data, tensor, number):
    at = data.index(tensor.encode()) + len(tensor) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: data[:-100], "cut short: tensor"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "number of tensors.*limit"),
        (lambda data: with_type(data, "blk.0.attn_q.weight", 16), r"blk\.0\.attn_q\.weight has the type IQ2_XXS"),
        (lambda data: with_type(data, "blk.0.attn_q.weight", 0), "overlaps"),
        (lambda data: data.replace(b"qwen3moe", b"deepseek"), "architecture.*deepseek"),
        (lambda data: data.replace(b"blk.1.attn_k_norm", b"blk.1.attn_x_norm"), "k_norm.weight is missing"),
        (lambda data: data.replace(b"gpt-2", b"other"), "pre-tokenizer 'other'"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(small, tmp_path, change, cause):
    (tmp_path / "bad.gguf").write_bytes(change(small.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        open_llm(tmp_path / "bad.gguf")


def test_any_damage_to_the_header_runs_or_is_refused(small, tmp_path):
    data, draws, refused = small.read_bytes(), random.Random(0), 0
    header_end = gguf.GGUFReader(small).data_offset
    for _ in range(100):
        at = draws.randrange(header_end)
        (tmp_path / "bad.gguf").write_bytes(data[:at] + draws.randbytes(1) + data[at + 1 :])
        try:
            open_llm(tmp_path / "bad.gguf").generate("ab", tenon.SamplingParams(max_tokens=1), use_tqdm=False)
        except ValueError:
            refused += 1
    assert 10 < refused < 100
