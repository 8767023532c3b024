"""Times drafts: what they gain on a real model, and what they cost on seeded weights of any shape.

    python benchmarks/speculation.py gains [--model MODEL] [--drafter MODEL] [--device cpu|cuda] [--cases NAME ...]
    python benchmarks/speculation.py verifying benchmarks/qwen3.5-27b [--drafts 4] [--mtp] [--device cpu|cuda]
    python benchmarks/speculation.py unrepeated benchmarks/qwen3-0.6b [--cases decode:1x256 mixed] [--device cpu|cuda]

`gains` runs one request at a time with and without drafts, and checks that the tokens are the same. A speed is the
tokens after the first over the time after the first. `verifying` gives the time of a step with a fixed number of
drafts, as a share of a plain one. `unrepeated` compares default lookup with none, on sampled text that does not repeat.
"""

import argparse
import asyncio
import inspect
import statistics
import time
from collections import Counter

import tenon
from tenon._bench.engine_cases import NO_DRAFTS, Generate, generator_of, parse_case
from tenon._engine import backlog, request

CHAT = [
    "Why is the sky blue? Explain it to a ten-year-old.",
    "Give me some advice on preparing for a job interview.",
    "What caused the fall of the Western Roman Empire?",
    "Write a short email that asks a neighbour to water my plants.",
]
EDITS = [
    f"{task} Reply with the whole code.\n\n```python\n{inspect.getsource(code)}```"
    for task, code in [
        ("Rename `limit` to `capacity` in this class.", backlog.Backlog),
        ("Rename `output` to `answer` in this method.", request.Update.add_to),
    ]
]
# For each case: the prompts, their temperature, and whether the drafter is the model or lookup.
CASES = {
    "edit-lookup": (EDITS, 0, False),
    "chat-lookup": (CHAT, 0, False),
    "chat-model": (CHAT, 0, True),
    "sampled-chat-model": (CHAT, 0.7, True),
}


async def timed_answer(engine: tenon.AsyncLLM, prompt: str, params: tenon.SamplingParams) -> tuple[list[int], Counter]:
    tokenized = engine._frontend.chat_prompt([{"role": "user", "content": prompt}])
    before, start, skipped = engine._engine.stats(), None, 0
    async for result in engine.generate({"prompt_token_ids": tokenized.token_ids}, params, "only"):
        tokens = list(result.outputs[0].token_ids)
        if start is None:
            start, skipped = time.perf_counter(), len(tokens)
    counts = Counter(seconds=time.perf_counter() - start, tokens=len(tokens) - skipped)
    after = engine._engine.stats()
    for name in ("num_verifications", "num_draft_tokens", "num_accepted_tokens"):
        counts[name] = getattr(after, name) - getattr(before, name)
    return tokens, counts


async def time_gains(options: argparse.Namespace) -> None:
    def load(config: dict | None) -> tenon.AsyncLLM:
        settings = {"device": options.device, "deterministic": True, "max_model_len": 2048, "num_kv_blocks": 256}
        return tenon.AsyncLLM(options.model, speculative_config=config, **settings)

    plain = load(NO_DRAFTS)
    for name in options.cases:
        prompts, temperature, has_model = CASES[name]
        drafting = load({"model": options.drafter} if has_model else None)
        params = tenon.SamplingParams(temperature=temperature, seed=1, max_tokens=options.max_tokens)
        without, with_drafts = Counter(), Counter()
        for prompt in prompts:
            expected, counts = await timed_answer(plain, prompt, params)
            without.update(counts)
            tokens, counts = await timed_answer(drafting, prompt, params)
            with_drafts.update(counts)
            assert tokens == expected
        drafting.shutdown()
        slow, fast = (counts["tokens"] / counts["seconds"] for counts in (without, with_drafts))
        print(
            f"{name:<20}{slow:7.1f} to {fast:7.1f} tok/s, {fast / slow:.2f} times; of {with_drafts['tokens']} tokens,",
            f"{with_drafts['num_accepted_tokens']} were among the {with_drafts['num_draft_tokens']} drafts",
            f"of {with_drafts['num_verifications']} steps",
            flush=True,
        )


def load_seeded(options: argparse.Namespace, config: dict | None, **settings: int) -> tenon.LLM:
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 2048} | settings
    return tenon.LLM(options.shape, device=options.device, deterministic=True, speculative_config=config, **settings)


def count_steps(llm: tenon.LLM, max_tokens: int, repeats: bool) -> Counter:
    """Of one greedy answer. If it `repeats` one token, lookup has drafts for every step."""
    bias = {0: 100} if repeats else None
    params = tenon.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logit_bias=bias)
    before, start = llm._engine.stats(), time.perf_counter()
    llm.generate({"prompt_token_ids": [0] * 130}, params, use_tqdm=False)
    seconds, after = time.perf_counter() - start, llm._engine.stats()
    drafted = after.num_verifications - before.num_verifications
    accepted = after.num_accepted_tokens - before.num_accepted_tokens
    return Counter(seconds=seconds, drafted=drafted, plain=max_tokens - accepted - drafted)


def seconds_per_step(llm: tenon.LLM, max_tokens: int, repeats: bool, plain_seconds: float | None = None) -> float:
    """Of a step with drafts if `plain_seconds` is given. A long run less a short one leaves out the prompt."""
    for length in (max_tokens, 4):  # Makes the plans.
        count_steps(llm, length, repeats)
    steps = count_steps(llm, max_tokens, repeats)
    steps.subtract(count_steps(llm, 4, repeats))
    if plain_seconds is None:
        return steps["seconds"] / steps["plain"]
    return (steps["seconds"] - steps["plain"] * plain_seconds) / steps["drafted"]


def time_verifying(options: argparse.Namespace) -> None:
    def measure(config: dict, repeats: bool, plain_seconds: float | None = None) -> float:
        llm = load_seeded(options, config, max_num_seqs=8, num_kv_blocks=256)
        return seconds_per_step(llm, options.max_tokens, repeats, plain_seconds)

    def share_of_plain(method: str, repeats: bool) -> float:
        plain = measure(NO_DRAFTS, repeats)
        config = {"method": method, "num_speculative_tokens_per_batch_size": [(1, 1, options.drafts)]}
        drafted = measure(config, repeats, plain)
        print(f"{method:<6}{plain * 1e6:.0f} us a plain step, {drafted * 1e6:.0f} with drafts", flush=True)
        return drafted / plain

    verifying = share_of_plain("ngram", repeats=True)
    print(f"verifying {options.drafts} drafts takes {verifying:.3f} of a plain step", flush=True)
    if options.mtp:
        print(f"an MTP draft takes {(share_of_plain('mtp', repeats=False) - verifying) / options.drafts:.3f}")


def time_unrepeated(options: argparse.Namespace) -> None:
    engines = [load_seeded(options, config, num_kv_blocks=options.num_kv_blocks) for config in (NO_DRAFTS, None)]

    def sampler_of(llm: tenon.LLM) -> Generate:
        return lambda prompts, lengths, temperature: generator_of(llm)(prompts, lengths, temperature or 1)

    for case in map(parse_case, options.cases):
        # The first round makes the plans, and the median passes over it.
        rounds = [[case.measure(sampler_of(llm)) for llm in engines] for _ in range(options.rounds)]
        plain, with_lookup = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        print(
            f"{case!s:<20}{plain:9.1f} to {with_lookup:9.1f} tok/s, {with_lookup / plain:.3f} times;",
            f"{engines[1]._engine.stats().num_verifications} verifications so far",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = parser.add_subparsers(required=True)

    gains = tasks.add_parser("gains")
    gains.set_defaults(run=lambda options: asyncio.run(time_gains(options)))
    gains.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    gains.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    gains.add_argument("--device", default="cpu")
    gains.add_argument("--max-tokens", type=int, default=160)
    gains.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))

    verifying = tasks.add_parser("verifying")
    verifying.set_defaults(run=time_verifying)
    verifying.add_argument("--drafts", type=int, default=4)
    verifying.add_argument("--max-tokens", type=int, default=120)
    verifying.add_argument("--mtp", action="store_true", help="also time the model's own drafting head")

    unrepeated = tasks.add_parser("unrepeated")
    unrepeated.set_defaults(run=time_unrepeated)
    unrepeated.add_argument("--cases", nargs="+", default=["decode:1x256", "mixed"])
    unrepeated.add_argument("--rounds", type=int, default=3)
    unrepeated.add_argument("--num-kv-blocks", type=int, default=18_000, help="of each of the two engines")

    for task in (verifying, unrepeated):
        task.add_argument("shape", help="a folder with a config.json")
        task.add_argument("--device", default="cuda")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
