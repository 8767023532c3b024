"""Adapters share a batch and give the answers of PEFT's merged models."""

import asyncio
import functools
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from tenon.lora.request import LoRARequest

import tenon
from gemmas import save_gemma
from hybrids import save_hybrid
from lora_adapters import KINDS, open_adapted, open_merged, save_adapter
from quantized_checkpoints import SCHEMES, quantize
from serving import Server
from support import (
    BOS,
    all_tokens,
    assert_right_in_float32,
    edit_json,
    judge_scores,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    save_checkpoint,
    save_tokenizer,
    scores,
)

SCORED = tenon.SamplingParams(temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0, max_tokens=12)
GREEDY = replace(SCORED, prompt_logprobs=None)
DENSE_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """A request for each kind of adapter."""

    @functools.cache
    def of(checkpoint):
        return [
            LoRARequest(kind, seed, save_adapter(tmp_path_factory.mktemp(kind), checkpoint, kind, seed=seed))
            for seed, kind in enumerate(KINDS, 1)
        ]

    return of


def run(llm, prompts, loras, params=GREEDY):
    return llm.generate(prompts, params, lora_request=loras, use_tqdm=False)


def assert_right_in_one_batch(llm, base, loras):
    """The adapters take turns, with the base model among them."""
    loras = [*loras, None] * 2
    results = run(llm, random_prompts(*range(3, 3 + 7 * len(loras), 7)), loras, SCORED)
    assert [result.lora_request for result in results] == loras
    for lora in set(loras):
        judge = open_merged(base, lora.path) if lora else open_judge(base)
        assert_right_in_float32(judge, [result for result in results if result.lora_request == lora])


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gemma", "hybrid"])
def test_adapters_in_one_batch_give_the_answers_of_their_merged_models(checkpoints, adapters, tmp_path, device, family):
    others = {"gemma": lambda: save_gemma(tmp_path, "2"), "hybrid": lambda: save_hybrid(tmp_path, "qwen3_5_text")}
    base = others.get(family, lambda: checkpoints(family))()
    llm = open_llm(base, device, dtype="float32", enable_lora=True, max_loras=4, max_num_batched_tokens=50)
    assert_right_in_one_batch(llm, base, adapters(base))


@pytest.mark.parametrize("options", [{"max_loras": 1, "max_cpu_loras": 1}, {"max_loras": 2, "tensor_parallel_size": 2}])
def test_more_adapters_than_slots_take_turns(checkpoint, adapters, options):
    llm = open_llm(checkpoint, dtype="float32", enable_lora=True, max_model_len=96, num_kv_blocks=7, **options)
    for _ in range(2):
        assert_right_in_one_batch(llm, checkpoint, adapters(checkpoint))


def test_adapters_on_a_quantised_base(tmp_path, adapters, device):
    source = save_checkpoint(tmp_path / "plain", "qwen3", hidden_size=256, intermediate_size=256)
    quantised = quantize(source, tmp_path / "quantised", SCHEMES["awq"])
    llm = open_llm(quantised.folder, device, dtype="float32", enable_lora=True, max_loras=4)
    assert_right_in_one_batch(llm, quantised.judge, adapters(source))


@pytest.mark.parametrize(("scheme", "dtype"), [("awq", "float16"), ("w4a16", "bfloat16"), ("qwen-fp8", "bfloat16")])
def test_a_quantised_base_keeps_its_bits_beside_an_adapter(tmp_path, adapters, device, scheme, dtype):
    """Only a step with no adapter fuses the activation with the product. Norms this wide can differ in order."""
    source = save_checkpoint(tmp_path / "plain", "qwen3", hidden_size=2560, intermediate_size=1024)
    folder = quantize(source, tmp_path / "quantised", SCHEMES[scheme]).folder
    llm = open_llm(folder, device, dtype=dtype, enable_lora=True, deterministic=True, enable_prefix_caching=False)
    prompts = random_prompts(500, 9)
    (alone,), (beside, _) = run(llm, prompts[0], None, SCORED), run(llm, prompts, [None, adapters(source)[0]], SCORED)
    assert torch.equal(scores(alone), scores(beside))


def test_in_bfloat16_the_error_is_at_most_that_of_peft(checkpoint, adapters, device):
    loras = adapters(checkpoint)
    llm = open_llm(checkpoint, device, dtype="bfloat16", enable_lora=True, max_loras=4)
    results = run(llm, random_prompts(*[500] * 4 * len(loras)), loras * 4, SCORED)
    for place, lora in enumerate(loras):
        own = results[place :: len(loras)]
        truth, theirs = (
            torch.cat([judge_scores(judge, all_tokens(result)) for result in own])
            for judge in (open_merged(checkpoint, lora.path), open_adapted(checkpoint, lora.path, device, "bfloat16"))
        )
        assert (torch.cat(list(map(scores, own))) - truth).abs().mean() <= 1.1 * (theirs - truth).abs().mean()


def test_a_result_has_the_same_bits_beside_other_adapters_and_with_drafts(checkpoint, adapters, device):
    loras, prompts = [*adapters(checkpoint), None], random_prompts(20, 31, 5, 64, 40)
    params = replace(SCORED, max_tokens=40, temperature=0.5, seed=3, logit_bias=dict.fromkeys(range(3), 100))
    options = {"dtype": "bfloat16", "deterministic": True, "speculative_config": {"num_speculative_tokens": 0}}
    lone = open_llm(checkpoint, device, enable_lora=True, **options)
    alone = [run(lone, prompt, lora, params)[0].outputs for prompt, lora in zip(prompts, loras, strict=True)]
    assert alone[-1] == run(open_llm(checkpoint, device, **options), prompts[-1], None, params)[0].outputs
    options["speculative_config"] = {"num_speculative_tokens_per_batch_size": [(1, 9, 3)]}
    llm = open_llm(checkpoint, device, enable_lora=True, max_loras=3, **options)
    assert [result.outputs for result in run(llm, prompts, loras, params)] == alone
    assert llm._engine.stats().num_accepted_tokens > 0


def test_adapters_share_no_cached_keys_and_changed_files_are_read_when_asked(checkpoint, adapters, tmp_path):
    first, second, *_ = adapters(checkpoint)
    llm, prompt = open_llm(checkpoint, enable_lora=True), random_prompts(40)
    own = LoRARequest("own", 9, shutil.copytree(first.path, tmp_path / "own"))
    results = [run(llm, prompt, lora)[0] for lora in (None, first, second, own, first, None)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 0, 32, 32]
    shutil.copytree(second.path, own.path, dirs_exist_ok=True)
    assert run(llm, prompt, own)[0].outputs == results[1].outputs
    assert run(llm, prompt, replace(own, load_inplace=True))[0].outputs == results[2].outputs
    assert (llm.list_loras(), llm.remove_lora(9), llm.remove_lora(9), llm.list_loras()) == (
        {1, 2, 9},
        True,
        False,
        {1, 2},
    )


def test_prompts_whose_adapters_alternate_still_share_steps(checkpoint, adapters, tmp_path):
    llm = open_llm(
        checkpoint, enable_lora=True, trace=tmp_path / "trace.json", speculative_config={"num_speculative_tokens": 0}
    )
    run(llm, random_prompts(*[4] * 8), adapters(checkpoint)[:2] * 4, replace(GREEDY, max_tokens=5))
    del llm
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("args", {}).get("op") == "argmax" for event in events) == 2 * 5


def test_streams_and_chats_take_adapters(checkpoint, adapters):
    lora, messages = adapters(checkpoint)[0], [{"role": "user", "content": "Hi"}]
    llm = open_llm(checkpoint, enable_lora=True)
    (expected,) = llm.chat(messages, GREEDY, lora_request=lora, use_tqdm=False)
    prompt = {"prompt_token_ids": expected.prompt_token_ids}
    assert run(llm, prompt, lora)[0].outputs[0].logprobs == expected.outputs[0].logprobs
    assert run(llm, prompt, None)[0].outputs[0].logprobs != expected.outputs[0].logprobs

    async def stream():
        engine = tenon.AsyncLLM(checkpoint, device="cpu", enable_lora=True)
        assert await engine.add_lora(lora)
        return [result async for result in engine.generate(prompt, GREEDY, "a", lora_request=lora)][-1]

    assert asyncio.run(stream()).outputs[0].logprobs == expected.outputs[0].logprobs


def test_an_adapters_folder_is_a_model(checkpoint, tmp_path):
    folder = save_adapter(tmp_path, checkpoint, r=24)
    llm = open_llm(folder, dtype="float32")
    assert_right_in_float32(open_merged(checkpoint, folder), run(llm, "Hello", None, SCORED))
    done = run_tenon(
        "generate", folder, "--device=cpu", "--raw", "--prompt=Hello", "--temperature=0", "--max-tokens=12", "--json"
    )
    assert json.loads(done.stdout)["token_ids"] == run(llm, "Hello", None)[0].outputs[0].token_ids
    assert "takes only its base" in run_tenon("verify", folder, check=False).stderr
    (folder / "chat_template.jinja").write_text("Own: {{ messages[0].content }}")
    llm, messages = open_llm(folder), [{"role": "user", "content": "Hi"}]
    assert llm.chat(messages, SCORED)[0].prompt == "Own: Hi"
    assert llm.get_tokenizer().apply_chat_template(messages, tokenize=False) == "Own: Hi"
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/trainer/base")
    with pytest.raises(ValueError, match=r"base_model_name_or_path .*/trainer/base does not exist.*as a LoRARequest"):
        open_llm(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(ValueError, match="has no base_model_name_or_path"):
        open_llm(folder)


def test_a_config_beside_an_adapter_does_not_make_it_a_whole_model(checkpoint, tmp_path):
    folder = save_adapter(tmp_path, checkpoint)
    shutil.copy(checkpoint / "config.json", folder)
    assert_right_in_float32(open_merged(checkpoint, folder), run(open_llm(folder), "Hello", None, SCORED))


def test_the_tokenizer_beside_an_adapter_gives_gemma_4_its_start_token(tmp_path):
    folder = save_adapter(tmp_path / "adapter", save_gemma(tmp_path / "base", "4-e"))
    save_tokenizer(folder)
    edit_json(folder / "tokenizer.json", post_processor=None)
    assert run(open_llm(folder), "a", None)[0].prompt_token_ids == [BOS, 64]


def test_the_limits_and_the_name_are_checked(checkpoint, adapters):
    llm = open_llm(checkpoint, enable_lora=True, max_loras=None)
    assert run(llm, "a", adapters(checkpoint)[0])[0].finished
    with pytest.raises(ValueError, match="max_loras has the wrong type"):
        open_llm(checkpoint, enable_lora=True, max_loras="2", max_cpu_loras=4)
    with pytest.raises(ValueError, match="lora_name must be text"):
        LoRARequest(["a"], 1, "path")


def test_the_server_offers_adapters_as_models(checkpoint, adapters):
    first, second, *_ = adapters(checkpoint)
    llm = open_llm(checkpoint, enable_lora=True)
    modules = [f"a={first.path}", json.dumps({"name": "b", "path": str(second.path)})]
    with Server(checkpoint, "--served-model-name=base", "--enable-lora", "--lora-modules", *modules) as server:
        assert [model.id for model in server.client.models.list()] == ["base", "a", "b"]
        for name, lora in {"a": first, "base": None, "b": second}.items():
            fields = {"model": name, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            reply = server.request("/v1/chat/completions", fields | {"messages": [{"role": "user", "content": "Hi"}]})[
                1
            ]
            (expected,) = run(llm, {"prompt_token_ids": reply["prompt_token_ids"]}, lora)
            assert (reply["model"], reply["choices"][0]["token_ids"]) == (name, expected.outputs[0].token_ids)
        status, error = server.request("/v1/completions", {"model": "c", "prompt": "Hi"})
        assert (status, error["error"]["message"]) == (
            404,
            "this server has the model 'base' with the adapters 'a', 'b', and not 'c'",
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_cannot_be_applied_is_refused_by_name_and_harms_nothing(checkpoint, adapters, tmp_path, ranks):
    good = adapters(checkpoint)[1]
    llm = open_llm(checkpoint, enable_lora=True, max_lora_rank=8, tensor_parallel_size=ranks)
    for lora, words in [
        (LoRARequest("d", 5, save_adapter(tmp_path, checkpoint, "rslora", use_dora=True)), "use_dora"),
        (adapters(checkpoint)[0], "max_lora_rank"),
        (LoRARequest("m", 6, "/no/adapter"), "/no/adapter does not exist"),
        (LoRARequest("m", 7, checkpoint), "adapter_config.json"),
        ("name", "must be a LoRARequest, got str"),
        ([good, good], "1 prompts, but 2 of lora_request"),
    ]:
        with pytest.raises(ValueError, match=words):
            run(llm, "a", lora)
    assert run(llm, "a", good)[0].finished
    with pytest.raises(ValueError, match="needs enable_lora"):
        run(open_llm(checkpoint), "a", good)


def test_all_ranks_get_one_version_of_an_adapter_that_is_being_replaced(checkpoint, tmp_path):
    llm = open_llm(checkpoint, enable_lora=True, tensor_parallel_size=2)
    versions = [save_adapter(tmp_path / str(seed), checkpoint, seed=seed) for seed in range(2)]
    live = shutil.copytree(versions[0], tmp_path / "live")

    def answer(folder):
        return run(llm, "a", LoRARequest("a", 1, folder, load_inplace=True))[0].outputs

    expected = list(map(answer, versions))
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(lambda: [answer(live) for _ in range(30)])
        for version in itertools.takewhile(lambda _: not answers.done(), itertools.cycle(versions)):
            shutil.copy(version / "adapter_model.safetensors", live / "next")
            (live / "next").replace(live / "adapter_model.safetensors")
    assert all(each in expected for each in answers.result())


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize(
    "edit",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["proj", "q_proj"]},
        {"target_modules": r".*\.q_proj"},
        {"target_modules": r".*_proj"},
        {"target_modules": "all-linear"},
        {"target_modules": r"(?:.*?(?:language|text).*?(?:attn|mlp).*?_proj.*?)|(?:\bmodel\.layers\.[\d]{1,}\..*j)"},
        {"exclude_modules": ["layers.0.mlp.up_proj"]},
        {"exclude_modules": r".*\.1\.mlp.*"},
        {"exclude_modules": ["p_proj", "lm_head"]},
        {"layers_to_transform": 0, "target_modules": DENSE_PROJECTIONS},
        {"layers_to_transform": [], "target_modules": DENSE_PROJECTIONS},
        {"layers_to_transform": list(range(20)), "target_modules": DENSE_PROJECTIONS},
    ],
)
def test_an_edited_config_is_refused_where_peft_would_drop_tensors(checkpoint, tmp_path, edit):
    def count_adapted():
        return sum("lora_A" in name for name, _ in open_adapted(checkpoint, tmp_path).named_parameters())

    save_adapter(tmp_path, checkpoint)
    saved = count_adapted()
    edit_json(tmp_path / "adapter_config.json", **edit)
    llm, lora = open_llm(checkpoint, enable_lora=True), LoRARequest("edited", 1, tmp_path)
    if count_adapted() == saved:
        assert run(llm, "a", lora)[0].finished
    else:
        with pytest.raises(ValueError, match=f"but {next(iter(edit))} in adapter_config.json leaves"):
            run(llm, "a", lora)
