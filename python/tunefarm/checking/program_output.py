"""Comparing what a whole program gave with its reference. Messages are logged, so they quote none of it."""

import re

import numpy as np

from tunefarm.checking.arguments import Argument
from tunefarm.checking.check import Answer, wrong_answer
from tunefarm.records.status import Cause

_NUMBER = re.compile(rb"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


def without_lines(text: bytes, pattern: re.Pattern[bytes]) -> bytes:
    """`text` less the lines that `pattern` matches."""
    return b"".join(line for line in text.splitlines(keepends=True) if not pattern.search(line))


def check_bytes(name: str, got: bytes, expected: bytes, rtol: float | None, atol: float | None) -> None:
    """Raises CandidateFailure.

    With a tolerance, the numbers in text may differ by that, and spaces freely.
    """
    if got == expected:
        return
    if rtol is None and atol is None:
        shared = min(len(got), len(expected))
        differs = np.frombuffer(got, np.uint8, shared) != np.frombuffer(expected, np.uint8, shared)
        at = int(np.argmax(np.append(differs, True)))
        line = got.count(b"\n", 0, at) + 1
        raise wrong_answer(
            Cause.MISMATCH,
            f"{name} differs from the reference's at byte {at:,}, "
            f"on line {line:,} ({len(got):,} bytes against "
            f"{len(expected):,}). If it may differ, give the CommandKernel check=, or the Workload rtol=.",
        )
    own, theirs = _NUMBER.split(got), _NUMBER.split(expected)
    if [each.split() for each in own[::2]] != [each.split() for each in theirs[::2]]:
        raise wrong_answer(Cause.MISMATCH, f"{name} differs from the reference's in more than its numbers.")
    found, wanted = (np.array(list(map(float, each[1::2]))) for each in (own, theirs))
    argument = Argument(role="returned", dtype="float64", rtol=rtol or 0.0, atol=atol or 0.0)
    if not (good := Answer(argument, wanted).compare(found)[0]).all():
        line = b"".join(own[: 2 * int(np.argmin(good)) + 1]).count(b"\n") + 1
        raise wrong_answer(
            Cause.MISMATCH,
            f"{name} has a wrong number on line {line:,} (rtol {argument.rtol:.2g}, "
            f"atol {argument.atol:.2g}). "
            f"{np.count_nonzero(~good)} of {good.size} numbers differ.",
        )
