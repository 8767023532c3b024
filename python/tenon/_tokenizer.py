"""Text to token ids and back, by the checkpoint's own files."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tenon._chat_template import ChatTemplate
from tenon._files import read_text
from tenon._tokenizer_files import load_backend, named_tokens, read_settings

_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Only the library's batch call lets go of the GIL, and it starts threads that a short text does not repay.
_LONG_TEXT = 10_000


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's: a printable byte stands for itself, and the others take the characters from 256 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_SYMBOL = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token_bytes: dict[int, bytes] = {}
        self._settings = read_settings(folder)
        self._backend = load_backend(folder, self._settings)
        self.special_tokens = named_tokens(self._settings)
        eos = self.special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return self._read_template("default", self._folder / "chat_template.jinja")

    @cached_property
    def tool_template(self) -> ChatTemplate | None:
        """Some checkpoints keep a second template, for conversations with tools."""
        return self._read_template("tool_use", self._folder / "additional_chat_templates/tool_use.jinja")

    def _read_template(self, name: str, file: Path) -> ChatTemplate | None:
        stored = self._settings.get("chat_template")
        if isinstance(stored, list):
            stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
        named = stored if isinstance(stored, dict) else {"default": stored}
        source = read_text(file) if file.exists() else named.get(name)
        return ChatTemplate(source, self.special_tokens) if isinstance(source, str) and source.strip() else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        if len(text) < _LONG_TEXT:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def has_token(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._spell(token_id)
        return self._token_bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        alone = self.decode([token_id])
        if _BROKEN_CHARACTER in alone:
            symbols = self._backend.id_to_token(token_id) or ""
            if byte := _BYTE_FALLBACK.fullmatch(symbols):
                return bytes.fromhex(byte[1])
            if all(symbol in _BYTE_OF_SYMBOL for symbol in symbols):
                return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in symbols)
        return self.decode([token_id, token_id])[len(alone) :].encode()  # The first may lose a leading space.


class Detokenizer:
    """Turns a request's new tokens into text as they arrive, and holds back a character until it is whole."""

    # Some tokenizers drop a leading space or join bytes, so new tokens are decoded after a few old ones.
    _CONTEXT_TOKENS = 6

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # A context that began inside a character, of up to four bytes, would spoil the bytes that follow it.
        tails = [list(prompt[-(self._CONTEXT_TOKENS + extra) :]) for extra in range(4)]
        self._context = next((tail for tail in tails if not self._decode(tail).startswith(_BROKEN_CHARACTER)), [])
        self._held: list[int] = []

    def add(self, ids: Sequence[int], *, is_last: bool) -> str:
        after = self._decode([*self._context, *self._held, *ids])
        if len(ids) > 1 and _BROKEN_CHARACTER in after:
            # A decoder may let one bad byte spoil its neighbours, and the text must not depend on how tokens arrive.
            return "".join(self.add([token], is_last=False) for token in ids) + self.add([], is_last=is_last)
        self._held += ids
        before = self._decode(self._context)
        if not is_last and (after.endswith(_BROKEN_CHARACTER) or after == before):
            return ""
        # The context reads differently only if it ended inside a character, or the new bytes spoil its last one.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        self._context, self._held = self._held, []
        return text

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens)
