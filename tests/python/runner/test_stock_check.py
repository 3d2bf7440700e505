"""The deep check through TVM's own server."""

import runpy

import pytest

from bench_verdicts import LABELLED, verdict
from farm.peers import HOST, states, stock_device, tracker_thread, until
from tunefarm import LocalBuilder, MeasureInput, RPCRunner, load_task

# The faults that only the harness shows, and right kernels that it must not take for them.
CHOSEN = "static_scratch joined_thread detached_after_first_call reads_whole_vectors reads_before_start"


@pytest.fixture(scope="module")
def kernels():
    found = [
        (workload, config, label)
        for workload, config, label, _ in runpy.run_path(str(LABELLED[0]))["KERNELS"]
        if workload.name == "scale" and set(map(str, config.values())) & set(CHOSEN.split())
    ]
    assert len(found) == len(CHOSEN.split())
    task = load_task(found[0][0])
    inputs = [MeasureInput(task, config) for _, config, _ in found]
    with LocalBuilder() as builder:
        yield list(zip(inputs, builder.build(inputs), (label for *_, label in found), strict=True))


def verdicts(kernels):
    with tracker_thread() as (port, _), stock_device(port, "stock"):
        until(lambda: states(port) == ["free"])
        with RPCRunner("stock", HOST, port) as runner:
            return [verdict(runner, candidate, build) for candidate, build, _ in kernels]


def test_it_shows_what_our_own_device_does(kernels):
    assert [found for found, _ in verdicts(kernels)] == [label for *_, label in kernels]


@pytest.mark.parametrize(("host_compiles", "expected"), [(True, "right"), (False, "unchecked")])
def test_with_no_compiler_there_the_host_builds_the_harness_or_says_what_is_lacking(
    kernels, monkeypatch, host_compiles, expected
):
    monkeypatch.setenv("CXX", "false")  # TVM's server compiles with this one.
    if not host_compiles:
        monkeypatch.setenv("TVM_NDK_CC", "false")
    ((found, message),) = verdicts([each for each in kernels if each[2] == "right"][:1])
    assert found == expected and ("forbidden pages" in message) is not host_compiles
