"""What is known of one workload's trials, from this run and from the log."""

import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator

import msgspec

from tunefarm.records.leaderboard import Leaderboard
from tunefarm.records.lines import FarmFault, Line, Revision, Trial, WorkloadInfo, trial_id
from tunefarm.records.results import MeasureResult
from tunefarm.session.journal import Journal, slimmed
from tunefarm.session.packed import Trials

_REMEMBERED_PROGRAMS = 4096


class Ledger:
    """Any thread may use it. Hold `lock` to read `board`. Unless it `resumes`, it never reads the log."""

    def __init__(self, journal: Journal, info: WorkloadInfo, resumes: bool) -> None:
        self.info, self.run = info, journal.run.id
        self.board = Leaderboard(objective=info.objective)
        self.trials = Trials()  # By id, earlier runs' included.
        self.lock = threading.RLock()
        self.by_program: OrderedDict[str, MeasureResult] = OrderedDict()
        self.devices_lost: dict[str, int] = {}  # By trial id: how many went down under that candidate.
        self.excluded: set[str] = set()  # Trials that this run may not run.
        self._journal, self._resumes = journal, resumes
        self._recalled = array("q")  # Positions in `trials`.
        self.recall()

    def write(self, line: Line) -> None:
        with self.lock:
            self._journal.write(self.info, line)
            self._tell(slimmed(line) if isinstance(line, Trial) else line)
            self._refill()

    def revise(self, identity: str, result: MeasureResult) -> None:
        self.write(Revision(workload=self.info.key, trial=identity, result=result, run=self.run))

    def exclude(self, identity: str) -> None:
        with self.lock:
            self.board.exclude(identity)
            self.excluded.add(identity)
            self._refill()

    def recall(self) -> None:
        """Takes in what others have added to the log."""
        with self.lock:
            for line in self._journal.unseen(self.info.key) if self._resumes else ():
                if isinstance(line, Trial) and line.id not in self.trials:
                    self._recalled.append(self.trials.next_position)
                self._tell(line)
            self._refill()

    def recalled(self) -> Iterator[Trial]:
        """Trials that came from elsewhere since the last call: an earlier run, or another writer."""
        with self.lock:
            self.recall()
            recalled, self._recalled = self._recalled, array("q")
        return (self.trials[self.trials.at(position).id] for position in recalled)

    def with_code(self, trial: Trial) -> Trial:
        """`trial` with its own code back in its recipe, if it brought any."""
        code = self._journal.codes.get(trial.config)
        return msgspec.structs.replace(trial, recipe={**trial.recipe, "code": code}) if code else trial

    def twins(self, identity: str) -> list[str]:
        """The trial, and those that share its program."""
        program = self.trials[identity].recipe.get("program")
        return [
            each.id for each in self.trials.values() if program and each.recipe.get("program") == program
        ] or [identity]

    def _refill(self) -> None:
        self.board.refill(self.trials.values())

    def _tell(self, line: Line) -> None:
        self.board.tell(line)
        if isinstance(line, Revision) and line.trial in self.trials:
            earlier = self.trials[line.trial]
            line = slimmed(line.applied_to(earlier))
            if line.id not in self.board:  # It keeps only the leaders.
                self.board.tell(line)
        elif isinstance(line, FarmFault):
            identity = trial_id(line.workload, line.config)
            self.devices_lost[identity] = max(line.devices_down, self.devices_lost.get(identity, 0))
        if isinstance(line, Trial):
            self.trials[line.id] = line
            self.excluded.discard(line.id)
            self.devices_lost.pop(line.id, None)
            if program := line.recipe.get("program"):
                self.by_program[program] = line.result
                if len(self.by_program) > _REMEMBERED_PROGRAMS:
                    self.by_program.popitem(last=False)
        else:
            for identity in filter(self.trials.__contains__, self.board.missing):
                self.board.restore(self.trials[identity])
