"""Text to token ids and back, by the checkpoint's own files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tenon._chat_template import ChatTemplate
from tenon._files import read_optional_json, read_text

_ADDED_TOKEN_KEYS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        source = read_text(folder / "tokenizer.json")
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{folder / 'tokenizer.json'} is not a valid tokenizer: {error}") from None
        # Training scripts leave these in the file, and they would cut or pad prompts.
        self._backend.no_truncation()
        self._backend.no_padding()

        self._settings = read_optional_json(folder / "tokenizer_config.json")
        self._add_tokens(self._settings.get("added_tokens_decoder") or {})
        self._special_tokens: dict[str, str] = {}
        for name, token in [*read_optional_json(folder / "special_tokens_map.json").items(), *self._settings.items()]:
            content = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(content, str):
                self._special_tokens[name] = content
        eos = self._special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None

    def _add_tokens(self, declared: Any) -> None:
        """Some checkpoints declare tokens in tokenizer_config.json that their tokenizer.json lacks."""
        file = self._folder / "tokenizer_config.json"
        try:
            for token_id, token in sorted((int(key), entry) for key, entry in declared.items()):
                if self._backend.id_to_token(token_id) is not None:
                    continue
                added = tokenizers.AddedToken(**{key: token[key] for key in _ADDED_TOKEN_KEYS if key in token})
                self._backend.add_tokens([added])
                if self._backend.token_to_id(added.content) != token_id:
                    raise ValueError(f"token {added.content!r} cannot take id {token_id} in tokenizer.json")
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{file}: added_tokens_decoder cannot be used: {error}") from None

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        file = self._folder / "chat_template.jinja"
        source = read_text(file) if file.exists() else self._settings.get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        return ChatTemplate(source, self._special_tokens) if isinstance(source, str) and source.strip() else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
        ids: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text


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
        self._held += ids
        before = self._decode(self._context)
        after = self._decode(self._context + self._held)
        if not is_last and (after.endswith(_BROKEN_CHARACTER) or after == before):
            return ""
        # The context reads differently only if it ended inside a character, or the new bytes spoil its last one.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        self._context, self._held = self._held, []
        return text

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens)
