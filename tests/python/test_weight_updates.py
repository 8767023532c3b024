"""New weights, sleep and an emptied prefix cache, as a training loop uses them."""

import asyncio
import contextlib
import copy
import functools
import random
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tenon
from checkpoint_edits import edit_tensors
from gemmas import save_gemma
from hybrids import save_hybrid
from lora_adapters import save_adapter
from mtp_heads import MtpHead
from serving import wait_until
from support import ROOT, generate, open_judge, open_llm, random_prompts, save_checkpoint, save_tokenizer

PROMPTS = random_prompts(40, 7)
LONG = tenon.SamplingParams(temperature=1, seed=1, ignore_eos=True, logprobs=0, max_tokens=500)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A PyTorch model with other weights than a checkpoint's, and the folder where it was saved."""

    @functools.cache
    def of(checkpoint):
        model, folder = copy.deepcopy(open_judge(checkpoint)), tmp_path_factory.mktemp("trained")
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        save_tokenizer(folder)
        return model, folder

    return of


def answers(llm):
    return [result.outputs for result in generate(llm, PROMPTS, prompt_logprobs=None)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "hybrid"])
def test_updated_weights_give_the_bits_of_a_fresh_load(checkpoints, trained, tmp_path, device, family, dtype):
    checkpoint = save_hybrid(tmp_path, "qwen3_5_text") if family == "hybrid" else checkpoints(family)
    model, folder = trained(checkpoint)
    llm = open_llm(checkpoint, device, dtype=dtype)
    old = answers(llm)
    llm.update_weights(model.to(device).named_parameters())
    assert answers(llm) == answers(open_llm(folder, device, dtype=dtype)) != old


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_list_changes_nothing(checkpoint, trained, ranks):
    model, folder = trained(checkpoint)
    llm = open_llm(checkpoint, tensor_parallel_size=ranks)
    old, good = answers(llm), list(model.cpu().state_dict().items())
    freed = torch.ones(2, 192)
    freed_views = list(freed)
    freed.untyped_storage().resize_(0)  # As FSDP does once it has sharded a parameter again.
    for bad, words in [
        *((("model.norm.weight", view), "model.norm.weight has no values in memory") for view in freed_views),
        (("model.norm.weight", torch.ones(192, device="meta")), "model.norm.weight cannot be read.* meta$"),
        (("model.layers.9.mlp.up_proj.weight", torch.ones(2)), "no weight named model.layers.9"),
        (("model.norm.weight", torch.ones(2)), r"model.norm.weight.*\[2\]"),
        (("model.norm.weight", torch.ones(192, dtype=torch.int32)), "model.norm.weight.*int32"),
        (("model.norm.weight", [1.0]), "model.norm.weight is list"),
        ("model.norm.weight", "one is str"),
    ]:
        with pytest.raises(ValueError, match=words):
            llm.update_weights([*(pair for pair in good if pair[0] != "model.norm.weight"), bad])
    assert generate(llm, PROMPTS[0], prompt_logprobs=None)[0].num_cached_tokens == 32
    assert answers(llm) == old
    llm.update_weights({name: tensor.numpy() for name, tensor in good})
    assert answers(llm) == answers(open_llm(folder, tensor_parallel_size=ranks))


def test_no_request_sees_mixed_weights(checkpoint, trained, device):
    model, folder = trained(checkpoint)
    options = {"device": device, "deterministic": True, "max_num_seqs": 2}
    old, new = (tenon.LLM(each, **options).generate(PROMPTS[0], LONG)[0].outputs for each in (checkpoint, folder))

    async def main():
        engine = tenon.AsyncLLM(checkpoint, **options)

        async def answer(request_id):
            return [result async for result in engine.generate(PROMPTS[0], LONG, request_id)][-1].outputs

        before = [asyncio.create_task(answer(f"before {number}")) for number in range(3)]
        return await asyncio.gather(*before, engine.update_weights(model.state_dict()), answer("after"))

    assert asyncio.run(main()) == [old, old, old, None, new]


@pytest.mark.parametrize("ranks", [1, 2])
def test_requests_and_changes_take_effect_in_the_order_of_their_calls(checkpoint, trained, tmp_path, ranks):
    """A request with an adapter is prepared on another thread, and the second version comes in two halves."""
    model, folder = trained(checkpoint)
    versions = [list(each.state_dict().items()) for each in (open_judge(checkpoint), model)]
    updates = [[versions[0]], [versions[1][:9], versions[1][9:]]]
    loras = [None, tenon.LoRARequest("a", 1, save_adapter(tmp_path, checkpoint), load_inplace=True)]
    options, params = {"enable_lora": True, "tensor_parallel_size": ranks}, replace(LONG, max_tokens=5)
    expected = [
        [result.outputs for result in open_llm(each, **options).generate([PROMPTS[0]] * 2, params, lora_request=loras)]
        for each in (checkpoint, folder)
    ]
    assert expected[0][0] != expected[0][1] != expected[1][1] != expected[1][0] != expected[0][0]

    async def main():
        engine, generator = tenon.AsyncLLM(checkpoint, device="cpu", max_model_len=600, **options), random.Random(0)

        async def answer(request_id, lora):
            return [each async for each in engine.generate(PROMPTS[0], params, request_id, lora_request=lora)][
                -1
            ].outputs

        calls, wanted, version = [], [], 0
        for number in range(40):
            if generator.random() < 0.4:
                version = 1 - version
                calls += map(engine.update_weights, updates[version])
                wanted += [None] * len(updates[version])
            else:
                kind = generator.randrange(2)
                calls.append(answer(str(number), loras[kind]))
                wanted.append(expected[version][kind])
        last = [answer("last", loras[1]), engine.sleep()]
        assert await asyncio.gather(*calls, *last) == [*wanted, expected[version][1], None]

    asyncio.run(main())


def test_a_request_is_refused_by_an_engine_that_did_not_prepare_it(checkpoint):
    first, second = (tenon.AsyncLLM(checkpoint, device="cpu") for _ in range(2))
    with pytest.raises(ValueError, match="the engine that prepared it"):
        second.submit([first.prepare(PROMPTS[0], LONG)])


@pytest.mark.parametrize(("n", "max_tokens"), [(4, 500), (128, 4)])
@pytest.mark.parametrize("change", ["update", "sleep"])
def test_every_answer_of_an_unread_stream_ends_under_the_old_weights(checkpoint, trained, change, n, max_tokens):
    engine = tenon.LLMEngine(checkpoint, device="cpu", max_num_seqs=1)
    params = replace(LONG, logprobs=20, n=n, max_tokens=max_tokens)
    engine.add_request("unread", PROMPTS[1], params)
    wait_until(
        lambda: engine._engine.stats().num_paused or engine._engine.stats().num_generated_tokens == n * max_tokens
    )
    engine.update_weights(trained(checkpoint)[0].state_dict()) if change == "update" else engine.sleep()
    while engine.has_unfinished_requests():
        results = engine.step()
    assert results[0].outputs == open_llm(checkpoint).generate(PROMPTS[1], params)[0].outputs


def test_a_generator_that_refills_one_buffer_is_refused(checkpoint, trained):
    buffer = torch.empty(10**5)

    def received():
        for name, tensor in trained(checkpoint)[0].named_parameters():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor.data)

    llm = open_llm(checkpoint)
    old = answers(llm)
    with pytest.raises(ValueError, match=r"embed_tokens.weight and .* share their memory"):
        llm.update_weights(received())
    assert answers(llm) == old


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_tied", [False, True])
def test_only_a_tied_head_may_share_the_memory_of_the_embeddings(tmp_path, is_tied, ranks):
    llm = open_llm(save_checkpoint(tmp_path, "llama", tie_word_embeddings=is_tied), tensor_parallel_size=ranks)
    matrix = torch.zeros_like(open_judge(tmp_path).lm_head.weight)
    with contextlib.nullcontext() if is_tied else pytest.raises(ValueError, match="share their memory"):
        llm.update_weights({"model.embed_tokens.weight": matrix, "lm_head.weight": matrix})
    with pytest.raises(ValueError, match="share their memory"):
        llm.update_weights({"model.norm.weight": matrix[0], "lm_head.weight": matrix})


def test_a_change_that_is_cancelled_never_happens_and_changes_keep_their_order(checkpoint, trained):
    may_run = threading.Event()

    @tenon.provider("silu_and_mul", name="held_up", device="cpu")
    def held_up(out, input):
        may_run.wait()
        tenon.ops.silu_and_mul(out, input, provider="native")

    async def main():
        engine = tenon.AsyncLLM(checkpoint, device="cpu", ops={"silu_and_mul": {"implementations": ["held_up"]}})

        async def answer():
            return [each async for each in engine.generate(PROMPTS[0], replace(LONG, max_tokens=3), "a")][-1].outputs

        running = asyncio.create_task(answer())
        for change in (engine.update_weights(trained(checkpoint)[0].state_dict()), engine.sleep()):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(change, 0.05)
        waiting = asyncio.create_task(engine.update_weights({}))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):  # It is queued behind another change.
            await asyncio.wait_for(engine.sleep(), 0.05)
        may_run.set()
        await waiting
        assert await running == await answer()
        for _ in range(10):  # The request ends just after the cancellation, before the change has looked again.
            may_run.clear()
            running, sleep = asyncio.create_task(answer()), asyncio.create_task(engine.sleep(level=2))
            await asyncio.sleep(0.01)
            sleep.cancel()
            await asyncio.sleep(0)
            may_run.set()
            await asyncio.wait([running, sleep])
            assert not await engine.is_sleeping()
        await asyncio.gather(engine.sleep(), engine.wake_up())
        assert not await engine.is_sleeping()

    try:
        asyncio.run(main())
    finally:
        may_run.set()


def test_each_round_may_have_an_event_loop_of_its_own(checkpoint):
    engine = tenon.AsyncLLM(checkpoint, device="cpu")

    async def round_of_changes():
        await asyncio.gather(engine.sleep(), engine.wake_up())
        return await engine.is_sleeping()

    assert [asyncio.run(round_of_changes()) for _ in range(2)] == [False, False]


@pytest.mark.parametrize("ranks", [1, 2])
def test_sleep_keeps_weights_adapters_and_drafter_and_refuses_requests(checkpoint, tmp_path, device, ranks):
    if device == "cuda" and ranks > 1:
        pytest.skip("needs two GPUs")
    drafts = {"model": checkpoint, "num_speculative_tokens_per_batch_size": [(1, 9, 2)]}
    options = {"enable_lora": True, "speculative_config": drafts, "tensor_parallel_size": ranks, "deterministic": True}
    llm = open_llm(checkpoint, device, enable_sleep_mode=True, **options)
    loras = [None, tenon.LoRARequest("a", 1, save_adapter(tmp_path, checkpoint))]
    params = replace(LONG, max_tokens=20)
    expected = llm.generate(PROMPTS, params, lora_request=loras)
    accepted = llm._engine.stats().num_accepted_tokens
    llm.sleep()
    for tags in ([], ["weights"]):
        llm.wake_up(tags)
        assert llm.is_sleeping()
        with pytest.raises(ValueError, match="asleep; call wake_up"):
            llm.generate("a")
    llm.wake_up()
    results = llm.generate(PROMPTS, params, lora_request=loras)
    assert [(each.outputs, each.num_cached_tokens) for each in results] == [(each.outputs, 0) for each in expected]
    assert (llm.is_sleeping(), llm._engine.stats().num_accepted_tokens) == (False, 2 * accepted)


def test_after_the_deeper_sleep_every_weight_must_be_given(trained, tmp_path, device):
    checkpoint = save_hybrid(tmp_path, "qwen3_5_text")
    model, folder = trained(checkpoint)
    llm = open_llm(checkpoint, device)
    answers(llm)
    llm.sleep(level=2)
    first, *others = model.named_parameters()
    with pytest.raises(ValueError, match="asleep"):
        llm.update_weights(others)
    llm.wake_up(tags=["weights"])
    llm.update_weights(others)
    llm.wake_up(tags=["kv_cache"])
    with pytest.raises(ValueError, match=f"has yet to give 1 of them, such as {first[0]}"):
        answers(llm)
    llm.update_weights([first])
    assert answers(llm) == answers(open_llm(folder, device))


@pytest.mark.parametrize("levels", [[2], [1, 2, 2]])
@pytest.mark.parametrize("lacking", ["layer_scalar", "mtp", "k_scale"])
def test_the_deeper_sleep_keeps_what_a_trainer_lacks(editable, tmp_path, device, lacking, levels):
    savers = {"layer_scalar": lambda: save_gemma(tmp_path, "4-e"), "mtp": lambda: save_hybrid(tmp_path, "qwen3_5_text")}
    folder = savers.get(lacking, lambda: editable)()
    policy, options = open_judge(folder), {}
    if lacking == "mtp":
        MtpHead(policy.model).add_to(folder)
        options = {"speculative_config": {"method": "mtp", "num_speculative_tokens_per_batch_size": [(1, 9, 2)]}}
    elif lacking == "k_scale":
        edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.tensor(0.01)}))
        options = {"kv_cache_dtype": "fp8"}
    llm = open_llm(folder, device, deterministic=True, **options)

    def run():
        return [each.outputs for each in generate(llm, PROMPTS, 40, logit_bias={5: 100, 6: 100})]

    old, accepted = run(), llm._engine.stats().num_accepted_tokens
    for level in levels:
        llm.sleep(level)
    llm.wake_up()
    llm.update_weights(policy.named_parameters())
    assert run() == old
    assert lacking != "mtp" or llm._engine.stats().num_accepted_tokens == 2 * accepted > 0


def test_the_prefix_cache_can_be_emptied(checkpoint):
    llm = open_llm(checkpoint)
    cached = []
    for action in (None, None, llm.reset_prefix_cache, None):
        assert action is None or action() is True
        cached.append(generate(llm, PROMPTS[0], prompt_logprobs=None)[0].num_cached_tokens)
    assert cached == [0, 32, 0, 32]


def test_a_hundred_rounds_leak_nothing(tmp_path, device):
    checkpoint = save_checkpoint(tmp_path / "base", "qwen3", num_hidden_layers=2)
    adapter, weights = save_adapter(tmp_path / "lora", checkpoint), open_judge(checkpoint, device).state_dict()
    llm = open_llm(checkpoint, device, enable_lora=True, max_cpu_loras=1)

    def used_after(rounds):
        for number in rounds:
            llm.generate(
                PROMPTS,
                replace(LONG, max_tokens=3),
                lora_request=tenon.LoRARequest("a", number, adapter),
                use_tqdm=False,
            )
            llm.sleep(1 + number % 2)
            llm.wake_up()
            llm.update_weights(weights)
        resident = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        return resident - (torch.cuda.mem_get_info()[0] if device == "cuda" else 0)

    before = used_after(range(1, 21))
    # One adapter alone takes half a megabyte.
    assert used_after(range(21, 121)) - before < 16 << 20


def test_the_training_example_raises_its_reward(real_model):
    command = [sys.executable, ROOT / "examples/reinforce.py", real_model]
    rewards = re.findall(r"reward ([\d.]+)", subprocess.check_output(command, text=True))
    assert float(rewards[-1]) > float(rewards[0]) + 0.3
