"""Lines and trials of a log of any length, held in about a hundred bytes each."""

import statistics
import threading
import zlib
from collections.abc import Iterator, Mapping

import msgspec

from tunefarm.records.lines import Line, Trial
from tunefarm.support.digests import DigestMap

_CHUNK_LINES = 256
_WHOLE_LINES = 4096
_decode_chunk = msgspec.msgpack.Decoder(list[Line]).decode


class PackedLines:
    """The latest lines stay whole. Older trials keep the mean of their samples; the log has the rest."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._latest: list[Line] = []
        self._unpacked: tuple[int, list[Line]] = (-1, [])

    def __len__(self) -> int:
        return len(self._chunks) * _CHUNK_LINES + len(self._latest)

    def drain(self) -> Iterator[Line]:
        """Gives up every line, freeing each chunk as it goes, or the reader's copy would double them."""
        chunks, latest, self._chunks, self._latest = self._chunks[::-1], self._latest, [], []
        while chunks:
            yield from _decode_chunk(zlib.decompress(chunks.pop()))
        yield from latest

    def __getitem__(self, position: int) -> Line:
        chunk, place = divmod(position, _CHUNK_LINES)
        if chunk >= len(self._chunks):
            return self._latest[position - len(self._chunks) * _CHUNK_LINES]
        if self._unpacked[0] != chunk:
            self._unpacked = (chunk, _decode_chunk(zlib.decompress(self._chunks[chunk])))
        return self._unpacked[1][place]

    def append(self, line: Line) -> None:
        self._latest.append(line)
        if len(self._latest) == _WHOLE_LINES + _CHUNK_LINES:
            oldest = list(map(_without_samples, self._latest[:_CHUNK_LINES]))
            self._chunks.append(zlib.compress(msgspec.msgpack.encode(oldest), 1))
            del self._latest[:_CHUNK_LINES]


class Trials(Mapping[str, Trial]):
    """By id. Any thread may use it."""

    def __init__(self) -> None:
        self._lines, self._positions = PackedLines(), DigestMap()
        self._count = 0
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, identity: object) -> bool:
        with self._lock:
            return isinstance(identity, str) and identity in self._positions

    def __getitem__(self, identity: str) -> Trial:
        with self._lock:
            if (position := self._positions.get(identity)) is None:
                raise KeyError(identity)
            return self.at(position)

    def __setitem__(self, identity: str, trial: Trial) -> None:
        with self._lock:
            self._count += identity not in self._positions
            self._positions[identity] = len(self._lines)
            self._lines.append(trial)

    def __iter__(self) -> Iterator[str]:
        for position in range(len(self._lines)):
            with self._lock:
                is_latest = self._positions.get(identity := self.at(position).id) == position
            if is_latest:
                yield identity

    @property
    def next_position(self) -> int:
        return len(self._lines)

    def at(self, position: int) -> Trial:
        """The trial as it was when it was added there."""
        with self._lock:
            trial = self._lines[position]
        assert isinstance(trial, Trial)
        return trial


def _without_samples(line: Line) -> Line:
    if not isinstance(line, Trial):
        return line
    costs = (statistics.fmean(line.result.costs),) if line.result.costs else ()
    result = msgspec.structs.replace(line.result, costs=costs, incumbent_costs=(), meters={}, output="")
    return msgspec.structs.replace(line, result=result)
