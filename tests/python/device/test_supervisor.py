"""A supervisor's answers to requests that it cannot serve."""

import msgspec
import pytest

from support import ROOT
from tunefarm.checking.arguments import Argument
from tunefarm.pool import Worker
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Describe, Envelope, Measure, Problem, Program, Reply
from tunefarm.runner import local
from tunefarm.support.errors import SetupError
from tunefarm.timing.subject import Timing

SAMPLES = ROOT / "tests" / "python" / "samples"


@pytest.fixture(scope="module")
def exchange():
    with Worker(preload=local.PRELOAD, initializer=local.install, initargs=(None, 0)) as worker:
        yield lambda message, timeout=30: worker.call(local.handle, message, timeout=timeout)


def ask(exchange, format="so", arguments=(), **problem):
    problem = Problem(key="k", arguments=arguments, **problem)
    request = Measure(problem=problem, program=Program(blob="b", format=format), timing=Timing())
    return DeviceClient(exchange).ask(request, {"b": b"not a library"})


def test_garbage_and_other_versions_are_refused(exchange):
    assert b"cannot read the request" in exchange(b"\xc1")
    later = Envelope(version=99, request=msgspec.Raw(b"\x01"))
    assert b"same release" in exchange(msgspec.msgpack.encode(later))
    assert DeviceClient(exchange).ask(Describe(), {}).cores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "dll"}, "not 'dll'"),
        ({"machine": "vax"}, "built for vax"),
        ({"arguments": (Argument(role="output", dtype="int8", shape=(1 << 60,)),)}, "smaller sizes"),
    ],
)
def test_a_bad_set_up_blames_no_candidate(exchange, options, message):
    with pytest.raises(SetupError, match=message):
        ask(exchange, **options)


def test_an_artifact_that_does_not_load_is_a_result(exchange):
    result = ask(exchange).result
    assert (result.error_no, result.stage) == (3, "load")


@pytest.mark.parametrize(
    "name",
    [
        "request-measure-v1.msgpack",
        "request-meet-v2.msgpack",
        "request-check-v2.msgpack",
        "request-read-v2.msgpack",
    ],
)
def test_a_host_of_an_earlier_release_is_told_to_upgrade(exchange, name):
    reply = msgspec.msgpack.decode(exchange((SAMPLES / name).read_bytes()), type=Reply)
    assert "Install the same release of tunefarm on both" in reply.message
