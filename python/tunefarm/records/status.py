"""How an attempt ended, and how far it got."""

from enum import IntEnum, StrEnum


class StatusKind(IntEnum):
    """The coarse outcome, numbered as in TVM."""

    COMPLETE = 1
    EXCEPTION = 2
    TIMEOUT = 3


class MeasureErrorNo(IntEnum):
    """The error numbers of AutoTVM and auto_scheduler."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    COMPILE_DEVICE = 3
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8

    @property
    def status(self) -> StatusKind:
        if self is MeasureErrorNo.NO_ERROR:
            return StatusKind.COMPLETE
        if self in (MeasureErrorNo.BUILD_TIMEOUT, MeasureErrorNo.RUN_TIMEOUT):
            return StatusKind.TIMEOUT
        return StatusKind.EXCEPTION


class Stage(StrEnum):
    """Where an attempt failed."""

    INSTANTIATE = "instantiate"
    BUILD = "build"
    LOAD = "load"
    RUN = "run"
    CHECK = "check"
    FARM = "farm"  # Not the candidate's fault: never a trial, never learnt from.


class Cause(StrEnum):
    """Why an attempt failed, more finely than its error number says."""

    INVALID_CONFIG = "invalid_config"
    WITHDRAWN = "withdrawn"  # The workload has changed, so that what was measured no longer holds.
    COMPILE_ERROR = "compile_error"
    EXCEPTION = "exception"
    SIGNAL = "signal"
    EXIT = "exit"
    TIMEOUT = "timeout"
    SLOW_BUILD = "slow_build"
    OUT_OF_MEMORY = "out_of_memory"
    OVER_LIMIT = "over_limit"  # A whole program printed, wrote or forked too much.
    MISMATCH = "mismatch"
    NOT_A_NUMBER = "not_a_number"
    UNWRITTEN_OUTPUT = "unwritten_output"
    ALTERED_INPUT = "altered_input"
    OUT_OF_BOUNDS = "out_of_bounds"
    KEEPS_STATE = "keeps_state"
    LATE_WRITE = "late_write"
    LEAK = "leak"
    DATA_RACE = "data_race"
    DEVICE_LOST = "device_lost"
    NO_DEVICE = "no_device"


class Depth(StrEnum):
    """How far a candidate was timed."""

    CUT = "cut"  # Stopped inside a call; its time is a lower bound.
    SCREENED = "screened"  # A few calls showed a clear loser.
    RACED = "raced"  # Interleaved with the incumbent.
    FULL = "full"  # Timed alone until steady, for want of an incumbent.
    FIXED = "fixed"  # Exactly as number, repeat and min_repeat_ms asked.
