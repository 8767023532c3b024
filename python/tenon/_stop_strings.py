"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str], *, include_in_output: bool) -> None:
        self._strings = strings
        self._include_in_output = include_in_output
        self._held = ""

    def add(self, text: str, *, may_stop: bool, is_last: bool) -> tuple[str, str | None]:
        """Returns the text that can no longer be part of a stop string, and the string if one is now whole."""
        seen, self._held = len(self._held), self._held + text
        if may_stop:
            starts = {stop: self._held.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._strings}
            if found := [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]:
                end, start, stop = min(found)
                return self._held[: end if self._include_in_output else start], stop
        safe = len(self._held) if is_last else min(map(self._start_of_partial, self._strings))
        released, self._held = self._held[:safe], self._held[safe:]
        return released, None

    def _start_of_partial(self, stop: str) -> int:
        start = self._held.find(stop[0], max(len(self._held) - len(stop) + 1, 0))
        while start >= 0 and not stop.startswith(self._held[start:]):
            start = self._held.find(stop[0], start + 1)
        return len(self._held) if start < 0 else start
