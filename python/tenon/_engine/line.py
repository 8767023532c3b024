"""Keeps requests, and changes to the model such as new weights or sleep, in the order in which they were asked for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Change:
    place: int
    refusal: str | None
    """What later requests are told. Without it, they wait."""
    is_cancelled: bool = False


class Line:
    """A request is held while an earlier change is in line. The dispatcher's lock guards all but `give_up`."""

    def __init__(self) -> None:
        self._places = itertools.count()
        self._changes: list[Change] = []
        self._reserved: set[int] = set()
        self._held: dict[int, int] = {}  # From a sequence's id to its place.

    def reserve(self) -> int:
        """A place for a request that is still being prepared. Later changes wait until it is given up."""
        place = next(self._places)
        self._reserved.add(place)
        return place

    def give_up(self, place: int) -> None:
        self._reserved.discard(place)

    def place_of(self, reserved: int | None) -> int:
        """A change may have overtaken a place that was given up."""
        return reserved if reserved is not None and reserved in self._reserved else next(self._places)

    def changes_before(self, place: int) -> list[Change]:
        return [change for change in self._changes if change.place < place]

    def hold(self, ids: Sequence[int], place: int) -> None:
        self._held.update(dict.fromkeys(ids, place))

    def is_held(self, id_: int) -> bool:
        return id_ in self._held

    def add_change(self, refusal: str | None) -> Change:
        self._changes.append(Change(next(self._places), refusal))
        return self._changes[-1]

    def is_first(self, change: Change) -> bool:
        return self._changes[0] is change and all(place > change.place for place in list(self._reserved))

    def remove_change(self, change: Change) -> list[int]:
        """Returns the sequences that are no longer held."""
        self._changes = [other for other in self._changes if other is not change]
        freed = [id_ for id_, place in self._held.items() if not self.changes_before(place)]
        for id_ in freed:
            del self._held[id_]
        return freed
