"""How a session on a device is lost."""


class DeviceLost(Exception):
    """The session is gone. The text says how."""


class StockSessionEnded(DeviceLost):
    """A stock server ended the session while the candidate, and not its rival, was running."""


def last_line(error: BaseException) -> str:
    """TVM's errors open with a native backtrace."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
