"""A supervisor's answers to requests that it cannot serve."""

import msgspec
import pytest

from support import ROOT
from tunefarm.checking.arguments import Argument
from tunefarm.pool import Worker
from tunefarm.protocol.client import DeviceClient
from tunefarm.protocol.requests import Describe, Envelope, Measure, Problem, Program, Read, Reply
from tunefarm.runner import local
from tunefarm.support.errors import InputError, SetupError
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


def test_stored_requests_of_each_version_are_served(exchange):
    def answer(name):
        return msgspec.msgpack.decode(exchange((SAMPLES / name).read_bytes()), type=Reply)

    assert answer("request-measure-v1.msgpack").result.ok
    assert [result.ok for result in answer("request-meet-v2.msgpack").results.values()] == [True, True]
    checked = answer("request-check-v2.msgpack")
    assert checked.complete and [each[:29] for each in checked.caveats] == ["It fails on inputs scaled up."]
    assert answer("request-read-v2.msgpack").value == [["<i8", (6).to_bytes(8, "little")]]


def test_a_request_travels_as_the_earliest_version_that_has_it(exchange):
    versions = []

    def noting(message, timeout):
        versions.append(msgspec.msgpack.decode(message, type=Envelope).version)
        return exchange(message)

    ask(noting)
    program = Program(blob="order", format="code")
    request = Read(
        problem=Problem(key="", arguments=()), program=program, timing=Timing(), meter="environment"
    )
    with pytest.raises(InputError, match="does not exist"):
        DeviceClient(noting).ask(request, {"order": msgspec.msgpack.encode({"python": "/no/such/python"})})
    assert versions == [1, 2]
