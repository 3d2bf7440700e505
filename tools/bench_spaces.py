"""Listing constrained spaces: the hub's GEMM beside Kernel Tuner, and sparse spaces of wide knobs."""

import time

from benchkit import Report, arguments
from tunefarm import Space

# CLBlast's GEMM as AutoTuningAssociation/benchmark_hub states it, in kernels/gemm_milo.json.
GEMM_KNOBS = {
    "GEMMK": [0],
    **dict.fromkeys(["MWG", "NWG"], (16, 32, 64, 128)),
    "KWG": [16, 32],
    **dict.fromkeys(["MDIMC", "NDIMC", "MDIMA", "NDIMB"], (8, 16, 32)),
    "KWI": [2],
    **dict.fromkeys(["VWM", "VWN"], (1, 2, 4, 8)),
    **dict.fromkeys(["STRM", "STRN", "SA", "SB"], (0, 1)),
    "KREG": [1],
    "PRECISION": [32],
}
GEMM_CONSTRAINTS = [
    "KWG % KWI == 0",
    *(f"{x}WG % ({x}DIM{matrix} * VW{x}) == 0" for x, matrix in ("MC", "NC", "MA", "NB")),
    *(f"KWG % ((MDIMC * NDIMC) / {threads}) == 0" for threads in ("MDIMA", "NDIMB")),
    "not (MWG == 128 and NWG == 128 and MDIMC == 8 and NDIMC == 8)",
]
SPARSE = [
    ["A * B * C * D == 1048576"],
    ["A * B * C * D <= 1024"],
    ["A % B == 0", "B % C == 0", "C % D == 0"],
    ["A * B == 4096", "A % C == 0", "B % D == 0"],
    ["A % B == 0", "C % D == 0", "A * C <= 4096"],
    ["A * B == C", "C % D == 0"],
    ["A * B <= 1024", "A * B == C * D"],
    ["A % (B * C * D) == 0"],
]


def timed(function, repeats):
    """The function's result, and its least time."""
    seconds = []
    for _ in range(repeats):
        began = time.process_time()
        result = function()
        seconds.append(time.process_time() - began)
    return result, min(seconds)


def main():
    from kernel_tuner.searchspace import Searchspace

    repeats, report = 1 if arguments(__doc__).parse_args().quick else 3, Report("spaces")
    knobs = {name: list(values) for name, values in GEMM_KNOBS.items()}
    ours, our_seconds = timed(lambda: list(Space(knobs, where=GEMM_CONSTRAINTS)), repeats)
    theirs, their_seconds = timed(lambda: Searchspace(knobs, list(GEMM_CONSTRAINTS), 1024).list, repeats)
    assert [tuple(each.values()) for each in ours] == sorted(theirs)
    detail = f"{len(ours):,} configurations in {our_seconds:.2f} s, against {their_seconds:.2f} s"
    report.figure("GEMM: share of Kernel Tuner's time", our_seconds / their_seconds, at_most=1, detail=detail)
    wide = dict.fromkeys("ABCD", range(1, 1025))
    for where in SPARSE:
        listed, seconds = timed(lambda where=where: list(Space(wide, where=where)), repeats)
        report.figure(", ".join(where), seconds, "s", at_most=5, detail=f"{len(listed):,} configurations")


if __name__ == "__main__":
    main()
