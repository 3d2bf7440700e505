"""Eight HTTP clients send 1,000 candidates, a tenth of them faulty. The server is killed and restarted."""

import http.client
import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchkit import Report, arguments
from service_kit import FAULTS, RIVALS, Service, variant

CLIENTS = 8
_PATIENCE_SECONDS = 200


@dataclass(frozen=True)
class Outcome:
    answered: int
    resent: int
    not_logged_once: int
    wrong_verdicts: int
    growth_mib: float  # Of the restarted server, over the second half of its work.
    has_winner: bool


def kind_of(number: int) -> str:
    return list(FAULTS)[number // 10 % len(FAULTS)] if number % 10 == 9 else "fast"


def drill(folder: Path, count: int) -> Outcome:
    log, resent, answers, memory = folder / "drill.jsonl", set(), [], []

    def send(number: int) -> dict[str, Any]:
        body = {"source": variant(kind_of(number), number), "name": str(number)}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                status, answer = service.ask("/v1/workloads/squares/candidates", body)
            except (OSError, http.client.HTTPException):
                resent.add(number)
                time.sleep(0.2)
                continue
            assert status == 200, answer
            return dict(answer)
        raise TimeoutError("The server did not come back.")

    cache = {"TUNEFARM_CACHE_DIR": str(folder / "cache")}
    with Service(RIVALS / "squares.py", "--log", log, environment=cache) as service:
        with ThreadPoolExecutor(CLIENTS) as clients:
            for future in as_completed([clients.submit(send, number) for number in range(count)]):
                answers.append(future.result())
                if len(answers) == count // 4:
                    service.kill()
                    service.start()
                elif len(answers) > count // 4:
                    memory.append(service.resident_mib())
        best = service.ask("/v1/workloads/squares/best")[1]["best"]
    lines = map(json.loads, log.read_bytes().splitlines())
    logged = Counter(line["id"] for line in lines if line["type"] == "trial")
    return Outcome(
        answered=len({each["id"] for each in answers}),
        resent=len(resent),
        not_logged_once=sum(logged[each["id"]] != 1 for each in answers),
        wrong_verdicts=sum(each["cause"] != FAULTS.get(kind_of(int(each["name"]))) for each in answers),
        growth_mib=memory[-1] - memory[len(memory) // 2],
        has_winner=bool(best and best["confirmed"] and best["checked"]),
    )


def main() -> None:
    count = 120 if arguments(__doc__).parse_args().quick else 1000
    report, began = Report("drill_service"), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        outcome = drill(Path(folder), count)
    detail = f"{outcome.resent} sent again; {time.monotonic() - began:.0f} s"
    report.figure("Candidates answered", outcome.answered, at_least=count, detail=detail)
    report.figure("Answered, and not in the log exactly once", outcome.not_logged_once, at_most=0)
    report.figure("Wrong verdicts", outcome.wrong_verdicts, at_most=0)
    report.figure("Confirmed winners", outcome.has_winner, at_least=1)
    report.figure("Server's growth over the second half of its work", outcome.growth_mib, "MiB", at_most=5)


if __name__ == "__main__":
    main()
