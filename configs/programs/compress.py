"""The smallest output that xz gives in time.

tunefarm tune compress.py --objective bytes --limit "seconds<=0.05"
"""

import lzma
from pathlib import Path

from tunefarm import CommandKernel, Space, Workload

OPTIONS = (
    "--lzma2=mf={FINDER},mode={MODE},nice={NICE},depth={DEPTH},dict={DICT_KIB}KiB,lc={LC},lp={LP},pb={PB}"
)

workload = Workload(
    name="compress",
    kernel=CommandKernel(
        depends=["../../docs"],  # Stands for your own data.
        build=["tar", "--create", "--sort=name", "--exclude=*.png", "--file=sample.tar", "../../docs"],
        run=["xz", "--stdout", OPTIONS, "sample.tar"],
        # Each setting gives other bytes, so they are judged by what they unpack to.
        check=lambda outputs: lzma.decompress(outputs[0]) == Path("sample.tar").read_bytes(),
    ),
    space=Space(
        {
            "FINDER": ["hc4", "hc3", "bt2", "bt3", "bt4"],
            "MODE": ["fast", "normal"],
            "NICE": [128, 4, 6, 8, 12, 16, 24, 32, 48, 64, 273],
            "DEPTH": [8, 1, 2, 3, 4, 6, 12, 16, 24, 32, 64, 256],
            "DICT_KIB": [1024, 4, 16, 64, 256],
            "LC": [3, 0, 1, 2, 4],
            "LP": [0, 1, 2, 3, 4],
            "PB": [2, 0, 1, 3, 4],
        },
        where=["LC + LP <= 4"],
    ),
    metrics={"bytes": lambda outputs: len(outputs[0])},
)
