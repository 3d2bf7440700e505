"""Which devices a client uses, on a fake clock."""

import pytest

from tunefarm.farm.status import DeviceStatus, FarmStatus, QueueStatus
from tunefarm.protocol.requests import Describe, Measure, Measured, Problem, Program
from tunefarm.records.results import MeasureResult
from tunefarm.runner.rpc.backlog import Backlog
from tunefarm.runner.rpc.pending import PendingRequest
from tunefarm.runner.rpc.roster import ALL_WORK, REST_SECONDS, Roster
from tunefarm.runner.rpc.scales import Scales
from tunefarm.timing.subject import Timing


def farm_of(addresses):
    devices = [DeviceStatus(key="k", state="free", address=address) for address in addresses]
    return FarmStatus(tracker="ours", devices=devices, queues={"k": QueueStatus(len(devices), 0, 0)})


def roster_of(addresses):
    roster = Roster("k")
    roster.survey(farm_of(addresses))
    return roster


def test_a_device_is_left_out_of_one_kind_of_work_until_it_rejoins():
    roster = roster_of("ab")
    assert roster.leave_out("a", "gpu")
    assert [roster.usable(scope, 0) for scope in ("gpu", "cpu")] == [1, 2]
    roster.survey(farm_of("b"))
    roster.survey(farm_of("ab"))
    assert roster.usable("gpu", 0) == 2


def test_what_all_refuse_is_the_requests_fault_unless_a_good_device_may_return():
    roster = roster_of("ab")
    assert [roster.leave_out(address, "work") for address in "ab"] == [True, False]
    assert roster.usable("work", 0) == 2
    roster.served("a", "work")
    roster.survey(farm_of("b"))
    assert roster.leave_out("b", ALL_WORK)


def test_a_sick_device_rests_and_the_farm_fails_only_with_its_last():
    roster = roster_of("ab")
    roster.failed_control("a", "Full.", 0)
    assert [roster.usable("work", now) for now in (0, REST_SECONDS)] == [1, 2]
    assert roster.failing_everywhere("work") is None
    roster.failed_control("b", "Full.", 0)
    assert roster.failing_everywhere("work") == "At a, it fails its control: Full."
    roster.served("a", "work")
    assert roster.failing_everywhere("work") is None


def backlog_of(addresses, *lost_before):
    backlog = Backlog("k", retries=2)
    backlog.roster.survey(farm_of(addresses))
    requests = [PendingRequest(Describe(), {}, lost_before=count) for count in lost_before]
    for pending in requests:
        backlog.add(pending)
    return backlog, requests


@pytest.mark.parametrize(
    ("devices", "lost", "sent"), [("a", 0, True), ("a", 2, False), ("ab", 2, True), ("abcd", 3, False)]
)
def test_a_remembered_killer_never_gets_the_last_device(devices, lost, sent):
    backlog, (pending,) = backlog_of(devices, lost)
    assert (backlog.take("a", 0) is pending) is sent
    assert sent or pending.reply.result(0).result.devices_lost == lost


def test_two_killers_do_not_get_the_last_two_devices_at_once():
    backlog, (first, second) = backlog_of("ab", 2, 2)
    assert (backlog.take("a", 0), backlog.take("b", 0)) == (first, None)
    backlog.lost(first, "a", "gone", went_down=True)
    assert backlog.take("b", 0) is None
    assert [each.reply.result(0).result.devices_lost for each in (first, second)] == [3, 2]


def test_a_lost_session_is_not_a_lost_device():
    backlog, (pending,) = backlog_of("a", 0)
    for _ in range(2):
        backlog.lost(backlog.take("a", 0), "a", "gone", went_down=False)
    assert pending.reply.result(0).result.devices_lost == 0


def test_fixed_counts_are_scaled_by_a_rival_on_the_same_device():
    scales, slowness, true_seconds = Scales(), {"fast": 1, "slow": 3}, {"first": 16, "best": 10}

    def measure(name, address):
        def ask(request, blobs):
            seconds = true_seconds[request.program.blob] * slowness[address]
            return Measured(result=MeasureResult(costs=(seconds,), seconds=seconds))

        program = Program(blob=name, format="so")
        request = Measure(problem=Problem(key="k", arguments=()), program=program, timing=Timing(number=1))
        return scales.scaled(ask(request, {}).result, request, {name: b""}, address, ask, alone=False)

    assert measure("first", "fast").seconds == 16
    best = measure("best", "slow")
    assert (best.seconds, best.costs, best.incumbent_costs) == (pytest.approx(10), (30,), (48,))
