"""Builds a tokenizer from the files that Transformers 4 and 5 write."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from tenon._files import read_optional_json, read_text

FILE_PATTERNS = [
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

_ADDED_TOKEN_KEYS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_settings(folder: Path) -> dict[str, Any]:
    settings = read_optional_json(folder / "tokenizer_config.json")
    older = read_optional_json(folder / "special_tokens_map.json")
    return older | settings if "added_tokens_decoder" in settings else settings | older


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `eos_token`."""
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    contents = {name: _content(token) for name, token in (named | (extra if isinstance(extra, dict) else {})).items()}
    return {name: content for name, content in contents.items() if content}


def load_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = _read_vocabulary(folder, settings)
    # Training scripts leave these in the file, and they would cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    _add_declared_tokens(backend, folder, settings)
    _add_special_tokens(backend, settings)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return backend


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _read_vocabulary(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    file = folder / "tokenizer.json"
    if not file.exists():
        if str(settings.get("tokenizer_class")).startswith("Qwen2") and (folder / "vocab.json").exists():
            return _read_slow_qwen2(folder)
        for other in ("tokenizer.model", "tekken.json", "vocab.json"):
            if (folder / other).exists():
                raise ValueError(
                    f"{file} is missing, and Tenon does not read this {other}; "
                    "Transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder) writes it"
                )
    source = read_text(file)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{file} is not a valid tokenizer: {error}") from None


def _read_slow_qwen2(folder: Path) -> tokenizers.Tokenizer:
    """What Transformers 4 saves with `use_fast=False`, which leaves the rest to the class."""
    vocabulary = read_optional_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges: Any = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    except Exception as error:
        raise ValueError(f"vocab.json and merges.txt in {folder} are not a valid tokenizer: {error}") from None
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), behavior="isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _add_declared_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Some checkpoints declare tokens beside the vocabulary that it lacks."""
    if declared := settings.get("added_tokens_decoder"):
        source = f"{folder / 'tokenizer_config.json'}: added_tokens_decoder"
    else:
        source = str(folder / "added_tokens.json")
        declared = {str(id_): {"content": content} for content, id_ in read_optional_json(Path(source)).items()}
    try:
        present = backend.get_added_tokens_decoder()
        by_id = {int(key): token for key, token in declared.items() if int(key) not in present}
        added = {
            id_: AddedToken(**{key: by_id[id_][key] for key in _ADDED_TOKEN_KEYS if key in by_id[id_]})
            for id_ in sorted(by_id)
            if backend.id_to_token(id_) in (None, by_id[id_]["content"])
        }
        backend.add_tokens(list(added.values()))
        for id_, token in added.items():
            if backend.token_to_id(token.content) != id_:
                raise ValueError(f"token {token.content!r} cannot take id {id_} in the vocabulary")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{source} cannot be used: {error}") from None


def _add_special_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """A fine-tune may name an ordinary or a new token as special, and nowhere else say so."""
    contents: list[str | None] = list(named_tokens(settings).values())
    for name in ("additional_special_tokens", "extra_special_tokens"):
        contents += map(_content, settings[name]) if isinstance(settings.get(name), list) else []
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([content for content in contents if content and content not in present])
