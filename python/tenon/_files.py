"""Reads a checkpoint's text files as editors save them."""

import json
import os
from pathlib import Path
from typing import Any


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ValueError(f"{path} is missing") from None
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None


def read_optional_json(path: Path) -> dict[str, Any]:
    """An absent file reads as an empty object."""
    if not os.path.lexists(path):
        return {}
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content
