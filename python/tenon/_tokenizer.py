"""Text to token ids and back, by the checkpoint's own files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from tenon._chat_template import ChatTemplate
from tenon._files import read_optional_json, read_text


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
        self._special_tokens: dict[str, str] = {}
        for name, token in [*read_optional_json(folder / "special_tokens_map.json").items(), *self._settings.items()]:
            content = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(content, str):
                self._special_tokens[name] = content
        eos = self._special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._backend.token_to_id(eos) if eos else None

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        file = self._folder / "chat_template.jinja"
        source = read_text(file) if file.exists() else self._settings.get("chat_template")
        if isinstance(source, list):
            named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
            source = named.get("default")
        return ChatTemplate(source, self._special_tokens) if isinstance(source, str) else None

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
        self._context = list(prompt[-self._CONTEXT_TOKENS :])
        self._held: list[int] = []

    def add(self, ids: Sequence[int], *, is_last: bool) -> str:
        self._held += ids
        before = self._decode(self._context)
        after = self._decode(self._context + self._held)
        if not is_last and (after.endswith("\N{REPLACEMENT CHARACTER}") or after == before):
            return ""
        # The context reads differently only if it ended inside a character, or the new bytes spoil its last one.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        self._context, self._held = self._held, []
        return text

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens)
