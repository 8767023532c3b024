"""Flags that people bring from InfiniLM and vLLM, for things that Tenon lacks."""

import difflib
from collections.abc import Iterable, Sequence

_LACKING = {
    "pipeline parallelism": ["--pp", "--node-rank", "--master-addr", "--master-port"],
    "data parallelism": ["--dp"],
    "expert parallelism or choice of MoE back end": ["--ep", "--moe-ep-backend", "--use-legacy-moe"],
    "multi-head latent attention": ["--use-mla"],
    "choice of weight layout": ["--pre-transpose"],
    "asynchronous loading": ["--weight-load"],
    "speculative decoding": ["--draft-model", "--num-draft-tokens"],
    "multimodal input": ["--image", "--video", "--video-num-frames"],
    "quantised KV cache": ["--kv-cache-dtype"],
    "warm-up run": ["--warmup"],
}

# The value of a flag that asks for what Tenon does anyway.
_HARMLESS = {
    "--pp": "1",
    "--dp": "1",
    "--ep": "1",
    "--node-rank": "0",
    "--weight-load": "sync",
    "--kv-cache-dtype": "auto",
}


def check_extra_arguments(arguments: Sequence[str], known_flags: Iterable[str]) -> None:
    """Raises ValueError for the first argument that cannot be honoured."""
    rest = iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in _HARMLESS and (value if equals else next(rest, None)) == _HARMLESS[flag]:
            continue
        for feature, flags in _LACKING.items():
            if flag in flags:
                only = f" except as {flag}={_HARMLESS[flag]}" if flag in _HARMLESS else ""
                raise ValueError(f"{flag} is not supported{only}: Tenon has no {feature}")
        if not flag.startswith("-"):
            raise ValueError(f"unexpected argument {argument!r}; give the prompt as --prompt")
        similar = difflib.get_close_matches(flag, known_flags, n=1, cutoff=0.8)
        raise ValueError(f"unknown option {flag}" + (f"; did you mean {similar[0]}?" if similar else ""))
