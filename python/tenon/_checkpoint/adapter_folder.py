"""What an adapter's folder says of the model that it belongs to."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tenon._files import read_optional_json
from tenon._text.tokenizer_files import read_settings, read_templates

_WAY_OUT = "load the base model, and give this as a LoRARequest"


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    base: str
    base_revision: str | None
    rank: int
    """The greatest of its modules. The engine checks the rest of the config."""

    @classmethod
    def read(cls, path: Path) -> "AdapterFolder":
        file = path / "adapter_config.json"
        config = read_optional_json(file)
        base, revision, patterns = map(config.get, ("base_model_name_or_path", "revision", "rank_pattern"))
        if not isinstance(base, str) or not base:
            raise ValueError(f"{file} has no base_model_name_or_path; {_WAY_OUT}")
        ranks = [config.get("r"), *(patterns.values() if isinstance(patterns, dict) else ())]
        rank = max((rank for rank in ranks if isinstance(rank, int)), default=1)
        return cls(path, base, revision if isinstance(revision, str) else None, rank)

    def find_base(self, find: Callable[..., Path]) -> Path:
        """Its name is often a path on the machine that trained the adapter."""
        try:
            return find(self.base, revision=self.base_revision)
        except ValueError as error:
            raise ValueError(
                f"the base_model_name_or_path of the adapter {self.path} cannot be used ({error}); {_WAY_OUT}"
            ) from None

    def templates(self) -> dict[str, str]:
        return read_templates(self.path, read_settings(self.path))

    @property
    def has_tokenizer(self) -> bool:
        """Trainers save theirs beside the adapter, often with a new chat template."""
        return any((self.path / name).is_file() for name in ("tokenizer.json", "tokenizer.model"))
