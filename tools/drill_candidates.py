"""The fault drill's candidates, whose verdicts are known, and the run that tunes them."""

import random
import sys
from concurrent.futures import Future
from pathlib import Path

import msgspec
import numpy as np

from tunefarm import CKernel, LocalBuilder, RPCRunner, Space, Workload, tune

BEST, KILLER = "best", "killer"
# How many in 10,000 get each verdict, and the least. The others are good.
SHARES = {
    BEST: (0, 1),
    KILLER: (2, 1),
    "timeout": (10, 1),
    "compile_error": (50, 2),
    "exit": (100, 2),
    "signal": (300, 2),
    "mismatch": (400, 2),
}
COMPILED_SHARE = 50  # One candidate in so many is compiled; compiling all would take ten times as long.
SOURCE = """
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#if IS_COMPILE_ERROR
#error planted
#endif
volatile int id = ID;
void run(float* x, float* y) {
  int server = 0, wrong = IS_MISMATCH || getenv("DRILL_SICK");
  if (IS_SIGNAL) *(volatile int*)0 = 1;
  if (IS_EXIT) _exit(3);
  while (IS_TIMEOUT) pause();
  if (IS_KILLER) {
    FILE* file = fopen(getenv("DRILL_SERVER"), "r");
    if (file && fscanf(file, "%d", &server) == 1 && server > 1) kill(server, SIGKILL);
    pause();
  }
  usleep((IS_BEST ? MICROSECONDS * 4 / 10 : MICROSECONDS) * atoi(getenv("DRILL_SLOWNESS")));
  for (int i = 0; i < 1024; i++) y[i] = 2 * x[i] + wrong;
}
"""


def plan(count: int, seed: int) -> list[str]:
    """Each candidate's verdict, by its ID. The first, which is the untuned kernel, is good."""
    planted = [
        name for name, (share, least) in SHARES.items() for _ in range(max(count * share // 10_000, least))
    ]
    verdicts = planted + ["good"] * (count - 1 - len(planted))
    random.Random(seed).shuffle(verdicts)
    # Equals race each other at length, so the best comes early and makes the rest clear losers.
    verdicts.remove(BEST)
    verdicts.insert(random.Random(seed).randrange(count // 10), BEST)
    return ["good", *verdicts]


def workload(folder: Path, verdicts: list[str]) -> Workload:
    tests = {name: [f"ID=={n}" for n, each in enumerate(verdicts) if each == name] for name in SHARES}
    macros = "".join(f"#define IS_{name.upper()} ({'||'.join(tests[name])})\n" for name in SHARES)
    # A short drill can afford calls that are long beside the delays of a busy machine.
    macros += f"#define MICROSECONDS {max(3_000_000 // len(verdicts), 1500)}\n"
    (folder / "drill.c").write_text(macros + SOURCE)
    return Workload(
        name="drill",
        kernel=CKernel(str(folder / "drill.c")),
        space=Space({"ID": range(len(verdicts))}),
        inputs=lambda rng: [rng.random(1024, dtype="float32"), np.empty(1024, "float32")],
        outputs=[1],
        inplace=[],
        reference=lambda x, y: [2 * x],
    )


class CopyingBuilder(LocalBuilder):
    """Gives most candidates a copy of a library with their verdict, with their ID added at its end."""

    def __init__(self, folder: Path, verdicts: list[str]) -> None:
        super().__init__()
        self._folder, self._verdicts = folder, verdicts
        self._built = {}

    def _submit(self, order, give_up_seconds):
        verdict = self._verdicts[number := order.config["ID"]]
        if (first := self._built.get(verdict)) is None or number % COMPILED_SHARE == 0:
            building = super()._submit(order, give_up_seconds)
            building.add_done_callback(lambda _: self._keep(verdict, building))
            return building
        copy, future = self._folder / f"{number}.so", Future()
        copy.write_bytes(Path(first.filename).read_bytes() + str(number).encode())
        future.set_result(msgspec.structs.replace(first, filename=str(copy), cached=True))
        return future

    def _keep(self, verdict, building):
        if not (building.cancelled() or building.exception() or building.result().error_no):
            self._built.setdefault(verdict, building.result())


def main(name: str, count: str, seed: str, address: str, key: str) -> None:
    folder, verdicts = Path(name), plan(int(count), int(seed))
    host, _, port = address.rpartition(":")
    with CopyingBuilder(folder, verdicts) as builder, RPCRunner(key, host, int(port), timeout=2) as runner:
        options = {"builder": builder, "runner": runner, "log": folder / "drill.jsonl"}
        result = tune(workload(folder, verdicts), trials=len(verdicts), strategy="grid", **options)
    sys.exit(result.diagnosis or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
