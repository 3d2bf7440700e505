"""One request on one leased device: who is to blame for what went wrong, and where the request goes next."""

import time

import msgspec

from tunefarm.farm.wire import Demand
from tunefarm.protocol.requests import (
    Compared,
    Describe,
    Description,
    Measure,
    Measured,
    Reply,
    Work,
    mismatch,
)
from tunefarm.records.failures import farm_fault
from tunefarm.records.results import MeasureResult
from tunefarm.records.status import Cause, Depth, MeasureErrorNo, Stage
from tunefarm.runner.blame import NoControl, RunJudge
from tunefarm.runner.rpc.backlog import Backlog
from tunefarm.runner.rpc.failures import DeviceLost, StockSessionEnded
from tunefarm.runner.rpc.link import Link
from tunefarm.runner.rpc.pending import PendingRequest, is_doubtful
from tunefarm.runner.rpc.scales import Scales
from tunefarm.support.errors import InputError, SetupError
from tunefarm.support.surroundings import MachineFault

_MAX_DOUBTS = 3
_OPINIONS = 3  # The most devices that a failure is tried on while no other program is known to be good.
_CONTROLS = 3  # Failed in a row, they set a device aside.
_PAUSE_SECONDS = 0.25


class Attempts:
    """Shared by the devices' threads."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._judge, self._scales = RunJudge(), Scales()
        self.kinds: dict[str, Description] = {}  # What the run times on, by the type of device.

    def make(self, pending: PendingRequest, link: Link, device: Description) -> bool:
        """Settles the request or puts it back. True if the session may take another.

        Raises DeviceLost, or MachineFault if the device keeps failing its control.
        """
        backlog, address, request = self._backlog, link.lease.address, pending.request
        try:
            if isinstance(request, Describe):
                backlog.served(pending, address, link.with_accelerator(device, request.device_type))
                return True
            reply = self._ask(pending, request, link, device)
            renewed = link.renew(int(isinstance(reply, Measured | Compared)))
        except NoControl:
            backlog.requeue(pending, rather_than=address)
            return True
        except MachineFault as fault:
            backlog.faulted(pending, address, str(fault))
            if not isinstance(request, Describe):
                self._await_passed_control(pending, request, link)
            return False
        except InputError as mistake:
            backlog.settle(pending, mistake)
            return False
        except SetupError as refusal:
            backlog.refused(pending, address, refusal)
            return False
        except DeviceLost as loss:
            survives = link.server_survives()
            if isinstance(loss, StockSessionEnded) and survives:
                backlog.settle(pending, Measured(result=_crashed_stock_session(address)))
                return False
            backlog.lost(pending, address, str(loss), went_down=not survives)
            raise
        goes_on = renewed.demand is not Demand.URGENT
        if is_doubtful(reply, stalled=renewed.stalled):
            pending.doubts += 1
            if pending.doubts < _MAX_DOUBTS:
                backlog.requeue(pending)
                return goes_on
            reply = Measured(result=farm_fault(Cause.DEVICE_LOST, "The device kept stalling.", address))
        elif _lost_its_rival(request, reply) and self._may_move(pending, address):
            backlog.requeue(pending, rather_than=address)
            return goes_on
        results = list(reply.results.values()) if isinstance(reply, Compared) else []
        if isinstance(reply, Measured):
            results = [result := reply.result]
            where = f"{address} ({result.device})" if result.device else address
            reply = Measured(
                result=msgspec.structs.replace(
                    result, device=where, environment=result.environment or device.fingerprint
                )
            )
        backlog.served(pending, address, reply)
        # On a stock server, a bad kernel may have damaged the session.
        return goes_on and not (link.is_stock and any(not each.ok for each in results))

    def _ask(self, pending: PendingRequest, request: Work, link: Link, device: Description) -> Reply:
        address, ask = link.lease.address, link.device.ask
        if device.machine and (
            reason := mismatch(request.problem, address, device.machine, device.cpu_features)
        ):
            raise SetupError(reason)
        if chosen := self.kinds.get(device_type := request.problem.device_type):
            own = link.with_accelerator(device, device_type).model
            # A stock server tells less of its model than ours, and some tell nothing.
            if not (own.startswith(chosen.model) or chosen.model.startswith(own)):
                raise SetupError(
                    f"It is a {own}, and this run times on a {chosen.model}. Give each kind a key of its own."
                )
        needs_control = self._may_move(pending, address)
        reply = self._judge.deliver(
            ask, request, pending.blobs, only_loading=link.is_stock, needs_control=needs_control
        )
        if isinstance(request, Measure) and isinstance(reply, Measured) and not request.timing.adaptive:
            alone = not self._backlog.devices(pending, without=address)
            scaled = self._scales.scaled(reply.result, request, pending.blobs, address, ask, alone=alone)
            return Measured(result=scaled)
        return reply

    def _may_move(self, pending: PendingRequest, address: str) -> bool:
        if address in pending.tried or len(pending.tried) >= _OPINIONS - 1:
            return False
        return self._backlog.has_untried_device(pending, besides=address)

    def _await_passed_control(self, pending: PendingRequest, request: Work, link: Link) -> None:
        for count in range(2, _CONTROLS + 1):
            time.sleep(_PAUSE_SECONDS)
            try:
                return self._judge.control(link.device.ask, request, pending.blobs)
            except MachineFault:
                if count == _CONTROLS:
                    raise
        return None


def _lost_its_rival(request: Work, reply: Reply) -> bool:
    """Then its time is on the scale of that device alone."""
    raced = isinstance(request, Measure) and request.incumbent is not None
    return raced and isinstance(reply, Measured) and reply.result.depth == Depth.FULL


def _crashed_stock_session(address: str) -> MeasureResult:
    return MeasureResult(
        error_no=MeasureErrorNo.RUNTIME_DEVICE,
        error_msg=f"The kernel ended its process on {address}. A stock server does not say how, and the "
        "Python one must now be restarted; `tunefarm device` survives this.",
        stage=Stage.RUN.value,
        cause=Cause.SIGNAL.value,
        device=address,
    )
