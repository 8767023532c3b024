"""Text to token ids and back, by the checkpoint's own files."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path

import tokenizers

from tenon._text.chat_template import ChatTemplate
from tenon._text.gguf_tokenizer import read_gguf_tokenizer
from tenon._text.tokenizer_files import load_backend, model_type, named_tokens, read_settings, read_templates

BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Only the library's batch call lets go of the GIL, and it starts threads that a short text does not repay.
_LONG_TEXT = 10_000
_MAX_TEMPLATES = 16
# SmolLM2 was trained to call tools, but its template has no place for them.
_SMOLLM2_GREETING = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's: a printable byte stands for itself, and the others take the characters from 256 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


_BYTE_OF_SYMBOL = _byte_level_alphabet()


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None


class Tokenizer:
    def __init__(self, folder: Path, *, model: Path | None = None, templates: dict[str, str] | None = None) -> None:
        """`folder` may also be a GGUF file. If it has no config.json, the `model` folder's tells the family."""
        self.folder = folder
        self.replacing_templates = templates or {}
        """They take the place of the folder's."""
        self._token_bytes: dict[int, bytes] = {}
        if folder.is_file():
            self._backend, self._settings = read_gguf_tokenizer(folder)
            family = self._settings["model_type"]
        else:
            self._settings = read_settings(folder)
            self._backend = load_backend(folder, self._settings)
            family = model_type(folder if model is None or (folder / "config.json").exists() else model)
        self.special_tokens = named_tokens(self._settings)
        self._compile = lru_cache(_MAX_TEMPLATES)(partial(ChatTemplate, special_tokens=self.special_tokens))
        eos = self.special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None
        # Gemma 4 degrades without a start token, and its files disagree on whether the tokenizer adds one.
        start = self.special_tokens.get("bos_token") if family.startswith("gemma4") else None
        self._needed_start: int | None = self._backend.token_to_id(start) if start else None

    @cached_property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return dict(self._backend.get_added_tokens_decoder())

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self.template("default") if "default" in self.template_sources else None

    @cached_property
    def template_sources(self) -> dict[str, str]:
        """By name. Some checkpoints keep a second one, "tool_use", for conversations with tools."""
        sources = dict(self.replacing_templates) or read_templates(self.folder, self._settings)
        if _SMOLLM2_GREETING in sources.get("default", "") and "tools" not in sources["default"]:
            sources.setdefault("tool_use", Path(__file__).with_name("smollm2_tool_use.jinja").read_text())
        return sources

    def template(self, name_or_source: str) -> ChatTemplate:
        stored = self.template_sources.get(name_or_source)
        return self._compile(stored or name_or_source, is_checkpoints=stored is not None)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        _check_unicode(text)
        if len(text) < _LONG_TEXT:
            encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if add_special_tokens and (start := self._needed_start) is not None:
            if ids[:1] != [start]:
                ids.insert(0, start)
            elif ids[1:2] == [start] and encoding.special_tokens_mask[0]:  # It was added before the text's own.
                del ids[0]
        return ids

    def encode_with_offsets(self, text: str) -> tokenizers.Encoding:
        _check_unicode(text)
        if len(text) < _LONG_TEXT:
            return self._backend.encode(text, add_special_tokens=False)
        return self._backend.encode_batch([text], add_special_tokens=False)[0]

    def without_added_tokens(self) -> tokenizers.Tokenizer:
        """It shares the vocabulary, so it costs no memory."""
        bare = tokenizers.Tokenizer(self._backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (step := getattr(self._backend, stage)) is not None:
                setattr(bare, stage, step)
        return bare

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def first_conflict(self, other: "Tokenizer") -> str | None:
        """A token to which the two give different ids. Added tokens do not count, since fine-tunes have their own."""
        ours, theirs = (each._backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return min((token for token, id_ in ours.items() if theirs.get(token, id_) != id_), default=None)

    def has_token(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None

    def is_fallback_byte(self, token_id: int) -> bool:
        """Whether it is one of SentencePiece's `<0x00>` to `<0xFF>`."""
        return _BYTE_FALLBACK.fullmatch(self._backend.id_to_token(token_id) or "") is not None

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._spell(token_id)
        return self._token_bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        alone = self.decode([token_id])
        if BROKEN_CHARACTER in alone:
            symbols = self._backend.id_to_token(token_id) or ""
            if byte := _BYTE_FALLBACK.fullmatch(symbols):
                return bytes.fromhex(byte[1])
            if all(symbol in _BYTE_OF_SYMBOL for symbol in symbols):
                return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in symbols)
        return self.decode([token_id, token_id])[len(alone) :].encode()  # The first may lose a leading space.
