"""A request's settings, and the checkpoint's defaults for them."""

import logging
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tenon._arguments import refuse_unsupported
from tenon._files import read_optional_json

_log = logging.getLogger("tenon")

# Settings of generation_config.json that change even a greedy answer, and the value of each that does not.
_NEUTRAL_VALUES = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1,
    "stop_strings": [],
    "suppress_tokens": [],
}


@dataclass(kw_only=True)
class SamplingParams:
    """Settings of one request, as in vLLM. Decoding is greedy, which `temperature=0` or `top_k=1` asks for."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = 16
    """None generates until `max_model_len`."""
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    """Report each new token's log-probability, and that of this many likeliest tokens (0 to 20)."""
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True

    def __new__(cls, **settings: object) -> "SamplingParams":
        refuse_unsupported("SamplingParams", settings.keys() - {field.name for field in fields(cls)})
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if self.temperature is not None and not (_is_number(self.temperature) and self.temperature >= 0):
            raise ValueError(f"temperature must be 0 or more, got {self.temperature!r}")
        if self.top_p is not None and not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        if self.top_k is not None and not (isinstance(self.top_k, numbers.Integral) and self.top_k >= -1):
            raise ValueError(f"top_k must be a whole number, or 0 or -1 for no limit, got {self.top_k!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def is_greedy(params: SamplingParams) -> bool:
    """False if the settings leave it to the checkpoint. Raises if they ask for random sampling."""
    if params.temperature == 0 or params.top_k == 1:
        return True
    asked = {
        "temperature": params.temperature,
        "top_k": None if params.top_k in (0, -1) else params.top_k,
        "top_p": None if params.top_p == 1 else params.top_p,
    }
    if given := ", ".join(f"{name}={value}" for name, value in asked.items() if value is not None):
        raise ValueError(f"{given} asks for random sampling, which Tenon lacks; use temperature=0 or top_k=1")
    return False


class GenerationDefaults:
    """The checkpoint's generation_config.json."""

    def __init__(self, folder: Path) -> None:
        file = folder / "generation_config.json"
        settings = read_optional_json(file)
        self.max_tokens: int | None = settings.get("max_new_tokens")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens >= 1):
            raise ValueError(f"{file}: max_new_tokens must be a whole number from 1, got {self.max_tokens!r}")
        self._samples = (
            bool(settings.get("do_sample")) and settings.get("temperature") != 0 and settings.get("top_k") != 1
        )
        self._unmet = [name for name, neutral in _NEUTRAL_VALUES.items() if settings.get(name) not in (None, neutral)]

    def check(self, params: SamplingParams) -> None:
        """Warns, once, of each default that would apply and that Tenon lacks."""
        if not is_greedy(params) and self._samples:
            self._unmet.append("do_sample")
            self._samples = False
        if self._unmet:
            unmet = " and ".join(self._unmet)
            _log.warning("generation_config.json sets %s, which Tenon lacks, so decoding is plain greedy", unmet)
            self._unmet = []
