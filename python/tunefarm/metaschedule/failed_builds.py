"""TVM's loop carries a failed build only as text. This keeps what our builders knew of each."""

from collections import OrderedDict

from tunefarm.records.results import BuildResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage
from tunefarm.tvm_api.plug_ins import BUILD_TIMEOUT_OPENING

_REMEMBERED = 4096
_OUTPUT_CHARACTERS = 2000
_failures: OrderedDict[str, BuildResult] = OrderedDict()


def remember_failure(text: str, build: BuildResult) -> str:
    _failures[text] = build
    _failures.move_to_end(text)
    if len(_failures) > _REMEMBERED:
        _failures.popitem(last=False)
    return text


def failure_behind(text: str) -> BuildResult:
    """Of another builder's failure, TVM's interface tells only whether it opens as a timeout does."""
    if text in _failures:
        return _failures[text]
    message, _, output = text.partition("\n")
    timed_out = message.startswith(BUILD_TIMEOUT_OPENING)
    return BuildResult(
        error_no=MeasureErrorNo.BUILD_TIMEOUT if timed_out else MeasureErrorNo.COMPILE_HOST,
        error_msg=message,
        stage=Stage.BUILD.value,
        cause=(Cause.TIMEOUT if timed_out else Cause.COMPILE_ERROR).value,
        output=output[-_OUTPUT_CHARACTERS:],
    )
