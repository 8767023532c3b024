"""Requests that come, stream and go while the engine runs."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tenon
from support import QUICK, edit_json, generate, open_llm, random_prompts, tokens_of
from tenon._request import Choice, Request
from tenon._stop_strings import StopStrings
from tenon._tokenizer import Tokenizer


def submit(llm, prompt, **settings):
    return llm._engine.submit([llm._frontend.prepare(prompt, tenon.SamplingParams(**settings))])


def wait_until_idle(llm):
    deadline = time.monotonic() + 30
    while (stats := llm._engine.stats()).num_running + stats.num_waiting:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert stats.num_used_kv_blocks == 0


@pytest.fixture
def endless(editable):
    """An engine for one sequence at a time, which would take hours to reach its length limit."""
    edit_json(editable / "config.json", max_position_embeddings=200_000)
    return open_llm(editable, max_num_seqs=1, max_model_len=None)


def feed(tokenizer, batches, finish_reason, **settings):
    """The updates that a choice makes of these deliveries of tokens."""
    choice = Choice(Request("0", None, [0], tenon.SamplingParams(**settings), tokenizer), 0, 0)
    updates = []
    for place, batch in enumerate(batches, 1):
        logprobs = [[SimpleNamespace(token_id=token, logprob=-1.0, rank=1)] for token in batch]
        reason = finish_reason if place == len(batches) else None
        progress = SimpleNamespace(token_ids=list(batch), logprobs=logprobs, finish_reason=reason, num_cached_tokens=0)
        updates.append(choice.advance(progress))
        if updates[-1].finish_reason:
            break
    return updates


@pytest.fixture
def words(tmp_path):
    vocabulary = {word: place for place, word in enumerate(["a", "wx", "y", "z", "?\n"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path)


def test_a_token_that_holds_a_stop_string_keeps_the_text_before_it(words):
    for batches in ([[0], [4], [2]], [[0, 4, 2]]):
        updates = feed(words, batches, "length", stop="\n", logprobs=0)
        assert "".join(update.text for update in updates) == "a?"
        assert [token for update in updates for token in update.token_ids] == [0, 4]
        assert sum(len(update.logprobs) for update in updates) == 2
        assert (updates[-1].finish_reason, updates[-1].stop_reason) == ("stop", "\n")


def test_the_start_of_a_stop_string_is_held_until_it_is_settled(words):
    def texts(tokens, **settings):
        return [update.text for update in feed(words, [[token] for token in tokens], "length", stop="wxyz", **settings)]

    assert texts([0, 1, 2, 3, 0]) == ["a", "", "", ""]
    assert texts([0, 1, 2]) == ["a", "", "wxy"]
    assert texts([0, 1, 0, 0]) == ["a", "", "wxa", "a"]
    assert "".join(texts([0, 1, 2, 3, 0], include_stop_str_in_output=True)) == "awxyz"
    assert "".join(texts([1, 2, 3, 0, 1, 2, 3, 0], min_tokens=3)) == "wxyza"


@QUICK
@given(pieces=st.lists(st.text("ab", max_size=4), min_size=1), stops=st.lists(st.text("ab", min_size=1), min_size=1))
def test_text_ends_at_the_first_stop_string_however_it_is_cut(pieces, stops):
    finder, shown, whole = StopStrings(stops, include_in_output=False), "", "".join(pieces)
    for place, piece in enumerate(pieces, 1):
        text, stop = finder.add(piece, may_stop=True, is_last=place == len(pieces))
        shown += text
        if stop:
            break
    cuts = (
        whole[: end - len(stop)]
        for end in range(len(whole) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if whole[:end].endswith(stop)
    )
    assert shown == next(cuts, whole)


def test_logprobs_have_each_tokens_true_bytes(checkpoint):
    tokenizer = Tokenizer(checkpoint)
    updates = feed(
        tokenizer, [[token] for token in tokenizer.encode("😀", add_special_tokens=False)], "length", logprobs=0
    )
    assert [update.text for update in updates] == ["", "", "", "😀"]
    spelt = [update.logprobs[0][update.token_ids[0]].token_bytes for update in updates]
    assert spelt == [bytes([byte]) for byte in "😀".encode()]


def test_each_seeded_choice_streams_to_its_own_end(checkpoint, device):
    llm = open_llm(checkpoint, device)
    settings = {"n": 4, "seed": 5, "temperature": 1, "max_tokens": 40, "ignore_eos": True}
    free = llm.generate("a", tenon.SamplingParams(**settings))[0].outputs
    assert len({tuple(output.token_ids) for output in free}) == 4
    stop = next(token for token in free[0].token_ids if all(token not in other.token_ids for other in free[1:]))
    updates = list(submit(llm, "a", stop_token_ids=[stop], **settings))
    for index, output in enumerate(free):
        own = [update for update in updates if update.index == index]
        expected = output.token_ids if index else output.token_ids[: output.token_ids.index(stop) + 1]
        assert [token for update in own for token in update.token_ids] == expected
        assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + ["length" if index else "stop"]
        assert index == 0 or "".join(update.text for update in own) == output.text


def test_a_stop_string_ends_the_request_in_the_engine(endless):
    answer = generate(endless, "a", None, stop="AAA", logit_bias={32: 100})[0].outputs[0]
    assert (answer.text, answer.token_ids, answer.stop_reason) == ("", [32] * 3, "AAA")
    wait_until_idle(endless)


@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_an_abandoned_stream_frees_its_place(endless, how):
    stream = submit(endless, "a", max_tokens=None, ignore_eos=True)
    assert next(stream).finish_reason is None
    waiting = submit(endless, "b", max_tokens=2, ignore_eos=True)
    assert (endless._engine.stats().num_running, endless._engine.stats().num_waiting) == (1, 1)
    if how == "cancelled":
        threading.Timer(0.01, stream.cancel).start()
        assert not any(update.finish_reason for update in stream)
    else:
        del stream
    assert list(waiting)[-1].finish_reason == "length"
    wait_until_idle(endless)


def test_an_event_loop_reads_many_streams_and_a_cancelled_task_frees_its_blocks(checkpoint):
    llm, prompts = open_llm(checkpoint), random_prompts(*range(1, 41))

    async def read(prompt, max_tokens):
        with submit(llm, prompt, temperature=0, max_tokens=max_tokens, ignore_eos=True) as stream:
            return [token async for update in stream for token in update.token_ids]

    async def serve():
        doomed = asyncio.create_task(read("a", None))
        await asyncio.sleep(0)
        doomed.cancel()
        return await asyncio.gather(*(read(prompt, 12) for prompt in prompts))

    assert asyncio.run(serve()) == tokens_of(generate(llm, prompts, 12))
    wait_until_idle(llm)
    assert llm._engine.stats().num_generated_tokens < 2 * 40 * 12 + 500


def test_a_step_holds_up_no_caller_and_its_failure_reaches_every_request_and_spoils_no_later_one(checkpoint):
    is_in_step, may_fail = threading.Event(), threading.Event()

    @tenon.provider("silu_and_mul", name="fails_once", device="cpu")
    def fails_once(out, input):
        if not is_in_step.is_set():
            is_in_step.set()
            may_fail.wait(30)
            raise OSError("the card fell out")
        tenon.ops.silu_and_mul(out, input, provider="native")

    llm = open_llm(checkpoint, max_num_seqs=1, ops={"silu_and_mul": {"implementations": ["fails_once"]}})
    running = submit(llm, "a" * 40)
    assert is_in_step.wait(30)
    waiting, cancelled = submit(llm, "b"), submit(llm, "c")
    cancelled.cancel()
    assert llm._engine.stats().num_running == 1
    may_fail.set()
    for stream in (running, waiting):
        with pytest.raises(RuntimeError, match="the card fell out"):
            list(stream)
    assert "the card fell out" in llm._engine.failure
    wait_until_idle(llm)

    (again,) = generate(llm, "a" * 40, prompt_logprobs=None)
    assert (again.num_cached_tokens, llm._engine.failure) == (0, None)
    assert again.outputs == generate(open_llm(checkpoint), "a" * 40)[0].outputs


def test_closing_the_engine_fails_what_is_unfinished(endless):
    stream = submit(endless, "a", max_tokens=None, ignore_eos=True)
    endless._engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        list(stream)
    with pytest.raises(RuntimeError, match="closed"):
        generate(endless, "a")


def test_dropping_an_llm_ends_its_threads(checkpoint):
    gc.collect()
    before = set(threading.enumerate())
    llm = open_llm(checkpoint)
    generate(llm, "a")
    threads = set(threading.enumerate()) - before
    del llm
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_an_interrupt_stops_generate_and_leaves_the_engine_clean(endless):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        generate(endless, ["a", "b"], None)
    signal.signal(signal.SIGINT, earlier)
    wait_until_idle(endless)
    assert len(tokens_of(generate(endless, "next", 20))[0]) == 20


def test_a_process_exits_with_a_request_running_and_a_forked_child_is_told_why_it_cannot_generate(checkpoint):
    script = """
import os, sys, pytest, tenon
llm = tenon.LLM(sys.argv[1], device="cpu")
stream = llm._engine.submit([llm._frontend.prepare("a", tenon.SamplingParams(n=9, max_tokens=None, ignore_eos=True))])
next(stream)
if os.fork() == 0:
    with pytest.raises(RuntimeError, match="fork"):
        llm.generate("a")
else:
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, checkpoint], check=True, timeout=60)
