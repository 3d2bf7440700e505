"""Collections of millions of keys that keep eight bytes of hash for each, and not the key itself.

Among a million keys, the chance that any two share a hash is one in thirty million.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

_BUCKETS = 1024  # Keeps each sorted array short enough to insert into.

Key = str | bytes


class _Digests:
    def __init__(self) -> None:
        self._buckets: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))

    def __contains__(self, key: Key) -> bool:
        return self._find(hash(key))[2]

    def _find(self, digest: int) -> tuple[int, int, bool]:
        """Its bucket, its place there, and whether it is present."""
        held = self._buckets[digest % _BUCKETS]
        place = bisect_left(held, digest)
        return digest % _BUCKETS, place, place < len(held) and held[place] == digest


class DigestSet(_Digests):
    def add(self, key: Key) -> None:
        bucket, place, present = self._find(hash(key))
        if not present:
            self._buckets[bucket].insert(place, hash(key))

    def update(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.add(key)


class DigestMap(_Digests):
    """From keys to whole numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._values: defaultdict[int, array[int]] = defaultdict(lambda: array("q"))

    def get(self, key: Key) -> int | None:
        bucket, place, present = self._find(hash(key))
        return self._values[bucket][place] if present else None

    def __setitem__(self, key: Key, value: int) -> None:
        bucket, place, present = self._find(hash(key))
        if present:
            self._values[bucket][place] = value
        else:
            self._buckets[bucket].insert(place, hash(key))
            self._values[bucket].insert(place, value)
