"""Resuming from a long log, and from one whose failures were not the candidates'."""

import msgspec

from rig import EXAMPLES
from tunefarm import Log, MeasureInput, MeasureResult, load_task, tune
from tunefarm.records.lines import Trial
from tunefarm.session.packed import PackedLines, Trials


def test_failed_records_are_measured_again_only_on_request(tmp_path):
    workload, path = EXAMPLES / "double.py", tmp_path / "log.jsonl"
    task = load_task(workload)
    poison = MeasureResult(
        error_no=2, error_msg="No space left on device", stage="build", cause="compile_error"
    )
    with Log(path) as log:
        log.append(MeasureInput(task, {"TILE": 32}), poison)
    assert tune(workload, log=path, strategy="grid").errors == {0: 1, 2: 1}
    assert tune(workload, log=path, strategy="grid", retry_failed=True).errors == {0: 2}
    assert not Log(path).failures() and len(list(Log(path).trials())) == 2


def test_packed_trials_read_back_with_the_mean_of_their_samples():
    trials = Trials()
    for number in range(5000):
        result = MeasureResult(costs=(number, number + 2), seconds=number + 1.0)
        trials[str(number)] = Trial(id=str(number), workload="w", config={"N": number}, result=result)
    trials["7"] = msgspec.structs.replace(trials["7"], run="later")
    assert len(trials) == len(list(trials)) == 5000 and "5000" not in trials
    assert (trials["7"].run, trials["8"].config, trials["8"].result.costs) == ("later", {"N": 8}, (9,))
    assert trials["4999"].result.costs == (4999, 5001)
    lines = PackedLines()
    for trial in trials.values():
        lines.append(trial)
    assert [line.id for line in lines.drain()] == list(trials) and not lines
