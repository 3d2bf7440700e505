"""What one client knows of the devices under its key. Plain logic that is told the time and does no I/O."""

from collections import Counter
from collections.abc import Collection, Hashable

from tunefarm.farm.status import FarmStatus

ALL_WORK = None  # The scope of a device that can take no request at all.
REST_SECONDS = 4.0  # After failed controls. Our tracker keeps the device aside for longer.
_DOWN_SECONDS = 8.0  # By then the tracker has noticed the silence too.


class Roster:
    """A scope names a kind of work. A device that refuses it is left out of that work only."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._total = 0
        self._listed: Counter[str] = Counter()  # A proxy has many devices at one address.
        self._aside: set[str] = set()
        self._names_differ = False  # A stock tracker may list a device under another address than it grants.
        self._reported: dict[str, str] = {}  # Why the tracker says that they fail their controls.
        self._sick: dict[str, tuple[float, str]] = {}  # Until when each rests, and why.
        self._down: dict[str, float] = {}
        self._left_out: dict[Hashable, set[str]] = {}
        self._last_served: dict[Hashable, str] = {}

    def survey(self, status: FarmStatus) -> None:
        ours = [each for each in status.devices if each.key == self._key]
        listed = Counter(each.address for each in ours)
        for address in self._listed.keys() - listed.keys():  # It may come back repaired.
            self._sick.pop(address, None)
            self._down.pop(address, None)
            for unfit in self._left_out.values():
                unfit.discard(address)
        self._listed, self._names_differ = listed, status.tracker == "stock"
        self._total = status.queues[self._key].total if self._key in status.queues else 0
        self._aside = {each.address for each in ours if each.state in ("set_aside", "draining")}
        self._reported = {each.address: each.reason for each in ours if each.failed_control}

    def excluded(self, scope: Hashable, now: float) -> set[str]:
        """The devices that get no work of this scope at present."""
        return {address for address, (until, _) in self._sick.items() if now < until} | self._unfit(scope)

    def usable(self, scope: Hashable, now: float, without: Collection[str] = ()) -> int:
        down = {address for address, until in self._down.items() if now < until}
        return self._count_without(self._aside | down | self.excluded(scope, now) | set(without))

    def failing_everywhere(self, scope: Hashable) -> str | None:
        """If every device that could take the work has failed its last control: one of them, and why."""
        reasons = self._reported | {
            address: f"it fails its control: {reason}" for address, (_, reason) in self._sick.items()
        }
        if not reasons or self._count_without(reasons.keys() | self._unfit(scope)):
            return None
        return "At {}, {}".format(*min(reasons.items()))

    def served(self, address: str, scope: Hashable) -> None:
        self._sick.pop(address, None)
        self._down.pop(address, None)
        self._last_served[scope] = self._last_served[ALL_WORK] = address

    def failed_control(self, address: str, reason: str, now: float) -> None:
        self._sick[address] = (now + REST_SECONDS, reason)

    def went_down(self, address: str, now: float) -> None:
        self._down[address] = now + _DOWN_SECONDS

    def leave_out(self, address: str, scope: Hashable) -> bool:
        """False if no other device could do better, in which case its refusal is the request's answer."""
        self._left_out.setdefault(scope, set()).add(address)
        unfit = self._unfit(scope)
        # One that has served may only be restarting.
        if self._count_without(self._aside | unfit) or self._last_served.get(scope, address) not in unfit:
            return True
        self._left_out.pop(scope)
        self._left_out.pop(ALL_WORK, None)
        return False

    def _unfit(self, scope: Hashable) -> set[str]:
        return {*self._left_out.get(ALL_WORK, ()), *self._left_out.get(scope, ())}

    def _count_without(self, addresses: set[str]) -> int:
        return max(self._total - sum(self._listed.get(each, self._names_differ) for each in addresses), 0)
