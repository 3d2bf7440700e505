import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tunefarm.farm.tracker.leases import Ledger, Policy, Pulse, Request, State
from tunefarm.farm.wire import Demand

POLICY = Policy(overdue_seconds=20, strikes=2)
KEYS = st.sampled_from("ab")
PICK = st.integers(0, 1000)


class Farm(RuleBasedStateMachine):
    """Checks the ledger against a plain record of what was offered and asked."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger(POLICY)
        self.now = 0.0
        self.tokens = itertools.count()
        self.offers = {}  # Each device's unused matchkey, or None.
        self.waiting = []
        self.probing = []

    def device(self, pick):
        return list(self.offers)[pick % len(self.offers)]

    def take(self, grants):
        for request, device, matchkey in grants:
            assert self.offers[device] == matchkey, "granted twice"
            assert request.key == device.key
            assert not device.draining and not self.ledger.why_set_aside(device)
            rivals = [other for other in self.waiting if other.key == request.key]
            if self.now - rivals[0].arrived >= POLICY.overdue_seconds:
                assert request is rivals[0], "an overdue request was passed over"
            else:
                assert request.priority == max(other.priority for other in rivals)
            self.offers[device] = None
            self.waiting.remove(request)

    @rule(key=KEYS, port=st.integers(1, 4), pulse=st.sampled_from(Pulse))
    def join(self, key, port, pulse):
        device = self.ledger.join(key, "host", port, self.now)
        device.pulse = pulse
        self.offers[device] = None

    @precondition(lambda self: self.offers)
    @rule(pick=PICK)
    def offer(self, pick):
        device = self.device(pick)
        self.offers[device] = str(next(self.tokens))
        self.take(self.ledger.offer(device, self.offers[device], self.now))

    @precondition(lambda self: self.offers)
    @rule(pick=PICK, draining=st.booleans())
    def hear(self, pick, draining):
        self.take(self.ledger.hear(self.device(pick), self.now, draining=draining))

    @precondition(lambda self: self.offers)
    @rule(pick=PICK)
    def leave(self, pick):
        device = self.device(pick)
        self.ledger.leave(device)
        del self.offers[device]

    @rule(key=KEYS, priority=st.integers(0, 2), client=st.sampled_from("xyz"), wait=st.sampled_from([3, 1e9]))
    def request(self, key, priority, client, wait):
        self.waiting.append(Request(key, priority, client, self.now, self.now + wait))
        self.take(self.ledger.request(self.waiting[-1]))

    @precondition(lambda self: self.waiting)
    @rule(pick=PICK)
    def cancel(self, pick):
        self.ledger.cancel(self.waiting.pop(pick % len(self.waiting)))

    @rule(port=st.integers(1, 4), failures=st.integers(0, 2))
    def report(self, port, failures):
        for _ in range(failures):
            self.ledger.failed(f"host:{port}", "lost", self.now)
        if not failures:
            self.ledger.succeeded(f"host:{port}")

    @precondition(lambda self: self.probing)
    @rule(answered=st.booleans())
    def probe(self, answered):
        self.take(self.ledger.probed(self.probing.pop().address, answered, self.now))

    @rule(seconds=st.sampled_from([1, 4, 7, 25]))
    def wait(self, seconds):
        self.now += seconds
        due = self.ledger.tick(self.now)
        for request in due.expired:
            assert request.deadline <= self.now
            self.waiting.remove(request)
        assert all(request.deadline > self.now for request in self.waiting)
        self.probing += due.to_probe

    @invariant()
    def nobody_waits_beside_a_free_device(self):
        queues = self.ledger.queues()
        for key in "ab":
            free = sum(d.key == key and self.ledger.state(d) is State.FREE for d in self.offers)
            pending = sum(request.key == key for request in self.waiting)
            total = sum(device.key == key for device in self.offers)
            assert not (free and pending)
            expected = {"total": total, "free": free, "pending": pending} if total or pending else None
            assert queues.get(key) == expected

    def teardown(self):
        """However the run went, one sound device serves all who wait, under a stream of top priorities."""
        for key in "ab":
            device = self.ledger.join(key, "sound", 1, self.now)
            owed = [request for request in self.waiting if request.key == key]
            for _ in range(len(owed) + 4):
                self.request(key, 99, "greedy", 1e9)
                self.now += 5
                self.offers[device] = str(next(self.tokens))
                self.take(self.ledger.offer(device, self.offers[device], self.now))
            assert not set(owed) & set(self.waiting), "starved"


TestFarm = Farm.TestCase
TestFarm.settings = settings(max_examples=150, stateful_step_count=60)


def served(ledger, device, count, now=0.0):
    return "".join(ledger.offer(device, str(turn), now)[0].request.client for turn in range(count))


def farm_with(*requests):
    ledger = Ledger()
    device = ledger.join("k", "host", 1, 0)
    for client, priority in requests:
        ledger.request(Request("k", priority, client, 0))
    return ledger, device


def test_priority_first_then_clients_take_turns():
    ledger, device = farm_with(*[("a", 1)] * 4, ("z", 0), ("b", 1), ("b", 1), ("v", 5))
    assert served(ledger, device, 8) == "vababaaz"


def test_demand_follows_priority_and_the_turn():
    ledger, device = farm_with(("a", 1), ("a", 1))
    served(ledger, device, 1)
    assert ledger.demand(device, 10) is Demand.NONE
    ledger.request(Request("k", 0, "low", 0))
    assert ledger.demand(device, 10) is Demand.WAITING
    assert ledger.demand(device, 200) is Demand.URGENT
    ledger.request(Request("k", 1, "equal", 0))
    assert [ledger.demand(device, now) for now in (1, 10)] == [Demand.WAITING, Demand.URGENT]
    ledger.request(Request("k", 2, "high", 0))
    assert ledger.demand(device, 0) is Demand.URGENT


def test_a_failing_device_rests_longer_each_time_and_reconnecting_does_not_help():
    ledger, device = farm_with()
    assert [ledger.failed("host:1", "lost", 0) for _ in range(3)] == [False, False, True]
    ledger.leave(device)
    device = ledger.join("k", "host", 1, 0)
    ledger.request(Request("k", 1, "a", 0))
    assert ledger.offer(device, "m", 0) == []
    assert [ledger.tick(now).to_probe for now in (4, 5, 6)] == [[], [device], []]
    assert ledger.probed("host:1", False, 6) == []
    assert [ledger.tick(now).to_probe for now in (15, 16)] == [[], [device]]
    assert len(ledger.probed("host:1", True, 16)) == 1
    assert ledger.failed("host:1", "lost again", 17)


def test_silence_means_what_the_kind_of_server_makes_it_mean():
    ledger = Ledger()
    idle = {pulse: ledger.join("k", "idle", port, 0) for port, pulse in enumerate(Pulse)}
    busy = {pulse: ledger.join("k", "busy", port, 0) for port, pulse in enumerate(Pulse)}
    for pulse in Pulse:
        idle[pulse].pulse = busy[pulse].pulse = pulse
        ledger.offer(idle[pulse], "m", 0)
    assert set(ledger.tick(300).silenced) == {idle[Pulse.WHEN_IDLE], idle[Pulse.ALWAYS], busy[Pulse.ALWAYS]}
    assert set(ledger.tick(4000).silenced) == {busy[Pulse.NEVER], busy[Pulse.WHEN_IDLE]}
    assert ledger.why_set_aside(busy[Pulse.NEVER]) == "its lease ran out"
    ledger.hear(idle[Pulse.ALWAYS], 4000)
    assert ledger.state(idle[Pulse.ALWAYS]) is State.FREE


def test_a_request_passes_over_the_devices_that_it_avoids():
    ledger = Ledger(POLICY)
    odd, good = (ledger.join("k", "host", port, 0) for port in (1, 2))
    choosy, plain = Request("k", 9, "a", 0, avoid=frozenset([odd.address])), Request("k", 1, "b", 0)
    assert ledger.offer(odd, "m", 0) == ledger.request(choosy) == []
    assert [grant.device for grant in ledger.request(plain)] == [odd]
    assert ledger.demand(odd, 9) is Demand.NONE
    assert [grant.request for grant in ledger.offer(good, "m", 0)] == [choosy]


def test_a_device_that_fails_its_control_stays_aside_until_its_own_passes():
    ledger = Ledger(POLICY)
    ledger.offer(device := ledger.join("k", "host", 1, 0), "m", 0)
    assert ledger.failed(device.address, "Full.", 0, control=True)
    assert ledger.why_set_aside(device) == "it fails its control: Full."
    ledger.hear(device, 1, trouble="Still full.")
    assert ledger.tick(POLICY.first_rest_seconds).to_probe == [device]
    assert ledger.request(Request("k", 1, "a", 5)) == ledger.probed(device.address, True, 5) == []
    assert ledger.fails_control(device) and ledger.state(device) is State.SET_ASIDE
    assert [grant.device for grant in ledger.hear(device, 6)] == [device]
