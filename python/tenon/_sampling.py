"""A request's settings, and the checkpoint's defaults for them."""

import logging
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tenon._files import read_optional_json

_log = logging.getLogger("tenon")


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
    asked = {"temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p}
    if given := ", ".join(f"{name}={value}" for name, value in asked.items() if value is not None):
        raise ValueError(f"{given} asks for random sampling, which Tenon lacks; use temperature=0 or top_k=1")
    return False


class GenerationDefaults:
    """The checkpoint's generation_config.json."""

    def __init__(self, folder: Path) -> None:
        settings = read_optional_json(folder / "generation_config.json")
        self.max_tokens: int | None = settings.get("max_new_tokens")
        self._unmet: list[str] = []
        if settings.get("do_sample") and settings.get("temperature") != 0 and settings.get("top_k") != 1:
            self._unmet.append("do_sample")
        if settings.get("repetition_penalty") not in (None, 1):
            self._unmet.append("repetition_penalty")

    def check(self, params: SamplingParams) -> None:
        if not is_greedy(params) and self._unmet:
            _log.warning(
                "generation_config.json sets %s, which Tenon lacks, so decoding is plain greedy; "
                "ask for that with temperature 0",
                " and ".join(self._unmet),
            )
            self._unmet = []
