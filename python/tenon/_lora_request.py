"""How a request names a LoRA adapter, as in vLLM."""

import os
from dataclasses import dataclass
from typing import SupportsIndex


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    """With `lora_path`, it tells adapters apart. Files that have changed need a new id, or `load_inplace`."""
    lora_path: str | os.PathLike[str] = ""
    """A folder as PEFT saves it, or a hub name."""
    base_model_name: str | None = None
    """Changes nothing."""
    load_inplace: bool = False
    """Each call that is given this request reads the files again."""

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            raise ValueError(f"lora_name must be text, got {self.lora_name!r}")
        if not isinstance(self.lora_int_id, SupportsIndex) or self.lora_int_id < 1:
            raise ValueError(f"lora_int_id must be a whole number from 1, got {self.lora_int_id!r}")
        if not isinstance(self.lora_path, str | os.PathLike) or self.lora_path == "":
            raise ValueError(f"lora_path must be a folder or a hub name, got {self.lora_path!r}")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str | os.PathLike[str]:
        return self.lora_path
