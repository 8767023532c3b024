"""InfiniCore's functions, made of canonical calls. `provider` holds for each of those. `tenon.ops` has them all."""

import enum
from typing import Any, TypeAlias

from tenon import _native
from tenon._native import ops as _ops

_Tensor: TypeAlias = Any
_Provider: TypeAlias = str | int | None
_Stream: TypeAlias = int | None


class RopeAlgo(enum.IntEnum):
    """Which elements of a head turn together: neighbours, or those half a head apart."""

    GPT_J = 0
    GPT_NEOX = 1


def select_last_token_hidden(
    output: _Tensor,
    hidden_states: _Tensor,
    input_offsets: _Tensor,
    *,
    provider: _Provider = None,
    stream: _Stream = None,
) -> None:
    """Writes the last row of each request to `output`."""
    _ops.select_last_token_hidden((output, hidden_states, input_offsets), provider, stream)


def topksoftmax(
    values: _Tensor | None,
    indices: _Tensor | None,
    x: _Tensor,
    topk: int,
    norm: int = 0,
    *,
    provider: _Provider = None,
    stream: _Stream = None,
) -> tuple[_Tensor, _Tensor]:
    """Writes and returns the weights and ids of each row's `topk` experts. An output that is None is made."""
    made = iter(_ops.topksoftmax((values, indices, x, topk, norm), provider, stream))
    return next(made) if values is None else values, next(made) if indices is None else indices


def random_sample(
    logits: _Tensor,
    random_val: float,
    topp: float,
    topk: int,
    temperature: float,
    *,
    out: _Tensor | None = None,
    provider: _Provider = None,
    stream: _Stream = None,
) -> _Tensor:
    """Draws one token, given a uniform `random_val`. The result is a 0-D int32, or `out` of any integer type."""
    made = _ops.random_sample((logits, random_val, topp, topk, temperature, out), provider, stream)
    return made[0] if made else out


def rope(
    x: _Tensor,
    pos_ids: _Tensor,
    sin_table: _Tensor,
    cos_table: _Tensor,
    algo: RopeAlgo = RopeAlgo.GPT_NEOX,
    *,
    out: _Tensor | None = None,
    provider: _Provider = None,
    stream: _Stream = None,
) -> _Tensor:
    """Rotates the heads of `x` into a new tensor, or into `out`, which may be `x`."""
    made = _ops.rope((x, pos_ids, sin_table, cos_table, algo, out), provider, stream)
    return made[0] if made else out


class RoPE:
    """Rotary position embedding with a table of its own. `device` and `dtype` are names, or PyTorch's objects."""

    def __init__(
        self,
        max_position_embeddings: int,
        rope_theta: float,
        head_dim: int,
        device: object = None,
        dtype: object = None,
        rotary_dim: int | None = None,
    ) -> None:
        device_name = "cpu" if device is None else str(device).removesuffix(":0")
        dtype_name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
        try:
            self._table = _native.rope_table(
                max_position_embeddings, rope_theta, head_dim, rotary_dim, device_name, dtype_name
            )
        except TypeError:
            raise ValueError("RoPE: rope_theta must be a number, and the sizes whole numbers") from None
        self._head_dim = head_dim

    def forward(
        self,
        states: _Tensor,
        position_ids: _Tensor,
        *,
        algo: RopeAlgo = RopeAlgo.GPT_NEOX,
        out: _Tensor | None = None,
        provider: _Provider = None,
        stream: _Stream = None,
    ) -> _Tensor:
        """Rotates `states` in place, unless `out` is given."""
        target = states if out is None else out
        _ops.RoPE((states, position_ids, self._table, self._head_dim, algo, target), provider, stream)
        return target

    __call__ = forward
