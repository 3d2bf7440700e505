from tunefarm.records.lines import WorkloadInfo
from tunefarm.records.status import MeasureErrorNo
from tunefarm.report.tuning import tuning_text
from tunefarm.search.results import TuneResult
from tunefarm.search.tally import FailureKind


def test_a_cause_is_shown_only_where_it_adds_to_the_outcome():
    info = WorkloadInfo(key="k", name="add", kind="c", target={"kind": "c"})
    failures = [
        FailureKind(MeasureErrorNo.COMPILE_HOST, "compile_error", "stray comma", 2),
        FailureKind(MeasureErrorNo.WRONG_ANSWER, "altered_input", "x changed", 1),
    ]
    result = TuneResult(info, 3, {"EXCEPTION": 3}, {}, None, None, failures, 0, "trials", "", None)
    assert tuning_text(result).splitlines()[-2:] == [
        "2 x compile error, first: stray comma",
        "1 x wrong answer (altered input), first: x changed",
    ]
