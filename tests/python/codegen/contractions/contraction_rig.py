"""Builds a random program of a case's space, with every access checked, and compares it with NumPy."""

import contextlib
import math
from dataclasses import replace
from unittest import mock

import numpy as np

from tunefarm.codegen import costs, spaces
from tunefarm.codegen.contractions import bands, space
from tunefarm.codegen.cpu import describe_cpu
from tunefarm.ir.expressions import Const, Read, reads
from tunefarm.ir.statements import Allocate, Branch, Loop, Prefetch, Store, expressions_of
from tunefarm.tvm_api.modules import tvm


def _checked(statements, faults):
    """Before each statement, sets `faults` if it would touch anything outside a buffer."""
    made = []
    for each in statements:
        if isinstance(each, Loop):
            each = replace(each, body=_checked(each.body, faults))
        elif isinstance(each, Branch):
            each = replace(each, then=_checked(each.then, faults), otherwise=_checked(each.otherwise, faults))
        if not isinstance(each, Allocate | Prefetch):
            touched = [node for node in reads(*expressions_of(each)) if node.mask is None]
            if isinstance(each, Store) and each.mask is None:
                touched.append(Read(each.buffer, each.offset, each.value.lanes))
            for read in touched:
                outside = (read.offset < 0) | (read.offset + read.lanes > read.buffer.size)
                if outside != Const(0, "bool"):
                    made.append(Branch(outside, [Store(faults, Const(0), Const(1, "int32"))]))
        made.append(each)
    return made


@contextlib.contextmanager
def stressed(rng, target, check_bounds):
    """Caches are often tiny and no work is too small for threads, so that small shapes are cut into blocks.

    With `check_bounds`, a program sets its first argument if it touches anything outside a buffer.
    """
    cpu = describe_cpu(target)
    if rng.random() < 0.6:
        cpu = replace(cpu, l1_bytes=1024, l2_bytes=int(rng.choice([4096, 32768])))
    emit = spaces.emit_function

    def emit_checked(body, parameters, *rest):
        body.statements = _checked(body.statements, parameters[0]) if check_bounds else body.statements
        return emit(body, parameters, *rest)

    with (
        mock.patch.multiple(spaces, describe_cpu=lambda _: cpu, emit_function=emit_checked),
        mock.patch.multiple(costs, PARALLEL_PRODUCTS=0, PARALLEL_COPIES=0, PARALLEL_ELEMENTS=0),
        mock.patch.object(space, "SLOWEST_RIVAL", math.inf),
        mock.patch.object(bands, "FEWEST_POSITIONS", 4),
    ):
        yield cpu


def random_program(rng, case, target, method=None, check_bounds=True, constants=None):
    """(function, arguments, description). The first argument counts faults, and the last is the output."""
    function = tvm.te.create_prim_func([tvm.te.placeholder((1,), "int32"), *case.tensors])
    with stressed(rng, target, check_bounds) as cpu:
        constants = constants or [1 + n for n in range(len(case.inputs)) if rng.random() < 0.4]
        found = spaces.match(function, target, constants)
        config = {name: values[rng.integers(len(values))] for name, values in found.knobs.items()}
        if method in found.knobs.get("method", ()):
            config["method"] = method
        unset = np.full(case.expected.shape, 77, str(case.tensors[-1].dtype))
        arrays = [np.zeros(1, "int32"), *case.inputs, unset]
        arrays = [found.pack(config, position, array) for position, array in enumerate(arrays)]
        return found.build(config), arrays, f"{case.text} {config} {constants=} {cpu.l2_bytes=} {target}"


def assert_right(case, faults, output, description):
    assert not faults.any(), f"out of bounds: {description}"
    if not case.tolerance:
        np.testing.assert_array_equal(output, case.expected, description)
        return
    limit = case.tolerance * max(np.abs(case.expected).max(), 1)
    np.testing.assert_allclose(output.astype("float64"), case.expected, 0, limit, err_msg=description)


def check_on_host(rng, case, target, method=None, check_bounds=True, constants=None):
    function, arrays, description = random_program(rng, case, target, method, check_bounds, constants)
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    tvm.tirx.build(function, tvm.target.Target(target))["main"](*tensors)
    assert_right(case, tensors[0].numpy(), tensors[-1].numpy(), description)
