"""What the user chooses about timing."""

import msgspec


class Timing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    timeout: float = 10.0
    number: int | None = None
    repeat: int | None = None
    min_repeat_ms: float | None = None
    cooldown_interval: float = 0.0
    cold: bool = False
    cutoff: float | None = None
    memory_limit_bytes: int | None = None

    @property
    def adaptive(self) -> bool:
        return self.number is None and self.repeat is None and self.min_repeat_ms is None
