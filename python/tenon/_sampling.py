"""A request's settings, and the checkpoint's defaults for them."""

import copy
import logging
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tenon import _native
from tenon._arguments import assign, refuse_unsupported, token_ids
from tenon._files import read_optional_json

_log = logging.getLogger("tenon")

_MAX_CHOICES = 16384
_MAX_STOP_STRINGS = 256
_MAX_STOP_LENGTH = 1024

# Giving any of these takes the decision from the checkpoint.
_SHAPING = ("temperature", "top_k", "top_p", "min_p")
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}

# Settings of generation_config.json that Tenon lacks, and the value of each that changes nothing.
_NEUTRAL_VALUES = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclass(kw_only=True)
class SamplingParams:
    """Settings of one request, as in vLLM. docs/usage.md describes them.

    If none of `temperature`, `top_k`, `top_p` and `min_p` is given, the checkpoint's generation_config.json decides.
    """

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    """None generates until `max_model_len`."""
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    """Report each new token's log-probability, and that of this many likeliest tokens (0 to 20)."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __new__(cls, **settings: object) -> "SamplingParams":
        refuse_unsupported("SamplingParams", settings.keys() - {field.name for field in fields(cls)})
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.n, numbers.Integral) or not 1 <= self.n <= _MAX_CHOICES:
            raise ValueError(f"n must be a whole number from 1 to {_MAX_CHOICES}, got {self.n!r}")
        for name in ("include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if isinstance(self.stop_token_ids, Iterator):  # Checking would use it up.
            self.stop_token_ids = list(self.stop_token_ids)
        if stop_strings(self) and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        native_params(self).check()

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


def stop_strings(params: SamplingParams) -> list[str]:
    strings = [params.stop] if isinstance(params.stop, str) else [] if params.stop is None else params.stop
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) for string in strings):
        raise ValueError("stop must be a string or a list of strings")
    if len(strings) > _MAX_STOP_STRINGS or not all(0 < len(string) <= _MAX_STOP_LENGTH for string in strings):
        raise ValueError(f"stop takes at most {_MAX_STOP_STRINGS} strings, each of 1 to {_MAX_STOP_LENGTH} characters")
    return list(strings)


def native_params(params: SamplingParams) -> _native.SamplingParams:
    given = {name: getattr(params, name) for name in _NEUTRAL_SAMPLING if getattr(params, name) is not None}
    return assign(
        _native.SamplingParams(),
        **_NEUTRAL_SAMPLING | given,
        seed=None if params.seed == -1 else params.seed,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=_logit_bias(params.logit_bias),
        max_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        ignore_eos=params.ignore_eos,
        stop_token_ids=token_ids("stop_token_ids", [] if params.stop_token_ids is None else params.stop_token_ids),
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )


def _logit_bias(biases: object) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, got {type(biases).__name__}")
    keys = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases)  # JSON's keys are text.
    return dict(zip(token_ids("logit_bias's keys", keys), biases.values(), strict=True))


class GenerationDefaults:
    """The checkpoint's generation_config.json."""

    def __init__(self, folder: Path) -> None:
        file = folder / "generation_config.json"
        stored = read_optional_json(file)
        self.max_tokens: int | None = stored.get("max_new_tokens")
        if self.max_tokens is not None and not (isinstance(self.max_tokens, int) and self.max_tokens >= 1):
            raise ValueError(f"{file}: max_new_tokens must be a whole number from 1, got {self.max_tokens!r}")
        # As in Transformers, the others mean nothing without do_sample.
        names = list(_NEUTRAL_SAMPLING) if stored.get("do_sample") else ["repetition_penalty"]
        self._sampling: dict[str, Any] = {name: stored[name] for name in names if stored.get(name) is not None}
        self._is_greedy = not stored.get("do_sample")
        try:
            SamplingParams(**self._sampling)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
        self._unmet = [name for name, neutral in _NEUTRAL_VALUES.items() if stored.get(name) not in (None, neutral)]

    def fill(self, params: SamplingParams) -> SamplingParams:
        """A checked copy with nothing left to decide. Warns once of defaults that would apply and that Tenon lacks."""
        filled = copy.copy(params)
        filled.__post_init__()
        filled.stop, filled.stop_token_ids = stop_strings(params), native_params(params).stop_token_ids
        defaults: dict[str, Any] = _NEUTRAL_SAMPLING
        if all(getattr(params, name) is None for name in _SHAPING):
            asks_for_chance = params.seed is not None or params.n > 1
            defaults = (
                defaults | self._sampling | ({"temperature": 0.0} if self._is_greedy and not asks_for_chance else {})
            )
            if unmet := " and ".join(self._unmet):
                _log.warning("generation_config.json sets %s, which Tenon does not apply", unmet)
                self._unmet = []
        for name, value in defaults.items():
            if getattr(params, name) is None:
                setattr(filled, name, value)
        return filled
