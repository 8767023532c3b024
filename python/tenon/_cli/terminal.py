"""What commands write to standard output and standard error."""

import logging
import sys

log = logging.getLogger("tenon")


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_label)
    handler.setFormatter(logging.Formatter("%(label)s%(message)s"))
    log.addHandler(handler)
    log.setLevel(level.upper())


def _label(record: logging.LogRecord) -> bool:
    severity = "error" if record.levelno >= logging.ERROR else "warning"
    record.label = f"tenon: {severity}: " if record.levelno >= logging.WARNING else ""
    return True


def require_stdout() -> None:
    if sys.stdout is None:
        raise ValueError("standard output is closed")


def write(text: str) -> None:
    # An answer may hold characters that the terminal's encoding lacks.
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
