"""Which of the user's references belongs to a task, and the problem that it sets."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from tunefarm.apply.rebuild import run_reference
from tunefarm.checking.arguments import Blobs
from tunefarm.checking.check import Array
from tunefarm.kernels.tir import standalone
from tunefarm.kernels.tir.interface import Interface
from tunefarm.metaschedule.candidates import Batch
from tunefarm.protocol.requests import Problem
from tunefarm.support.errors import InputError
from tunefarm.support.mistakes import users_code
from tunefarm.tvm_api import functions
from tunefarm.tvm_api.values import is_module

_logger = logging.getLogger("tunefarm")


class References:
    """PrimFuncs and NumPy callables, each with the name of its task or with none."""

    def __init__(self, given: Any) -> None:
        self._entries = [] if given is None else list(_flattened("", given))
        if given is not None and not self._entries:
            raise InputError(
                'reference= holds no PrimFunc. Lower a Relax module first, with relax.get_pipeline("zero").'
            )

    def problem(self, batch: Batch, tasks: int) -> tuple[Problem, Blobs]:
        """`tasks` is how many TVM's loop is tuning; 0 outside it."""
        info, interface = batch.info, batch.candidates[0].note.interface
        reference = self._choose(batch, interface, tasks)
        if functions.is_function(reference):
            problem, blobs = run_reference(standalone.checked_problem, info.key, reference, info.target)
        else:
            function = None if batch.module is None else functions.entry_function(batch.module)
            answers = None if reference is None else _on_all_arguments(reference, interface)
            problem, blobs = standalone.problem_of(info.key, interface, info.target, answers, function)
        # Of an artifact that came with no target, the architecture is not known.
        return (problem if interface.likeness else msgspec.structs.replace(problem, machine="")), blobs

    def _choose(self, batch: Batch, interface: Interface, tasks: int) -> Any:
        if not self._entries:
            return None
        fitting = [
            (name, each)
            for name, each in self._entries
            if not functions.is_function(each) or functions.signature_of(each) == interface.signature
        ]
        references = [each for _, each in fitting if functions.is_function(each)]
        if batch.module is not None:
            own = functions.entry_function(batch.module)
            found = [each for name, each in fitting if name == batch.info.name]
            found += [each for each in references if functions.same_function(each, own)]
        else:
            found = [each for each in references if functions.likeness_of(each) == interface.likeness]
            found = found if len(found) == 1 else []
        if found:
            return found[0]
        # Equal shapes prove nothing where there are other tasks or other references.
        if fitting and len(self._entries) == 1 and tasks <= 1:
            return fitting[0][1]
        shapes = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in interface.signature)
        trouble = f"No reference is clearly that of the task {batch.info.name!r}, which takes ({shapes})"
        advice = "Give its unscheduled PrimFunc, or name it: reference={task name: function}."
        if tasks == 1:
            raise InputError(f"{trouble}. {advice}")
        _logger.warning("%s, so its answers are not checked. %s", trouble, advice)
        return None


def _flattened(name: str, given: Any) -> Iterator[tuple[str, Any]]:
    if is_module(given):
        yield from ((name or own, function) for own, function in functions.by_name(given).items())
    elif isinstance(given, Mapping):
        for key, value in given.items():
            yield from _flattened(str(key), value)
    elif isinstance(given, list | tuple):
        for value in given:
            yield from _flattened(name, value)
    elif functions.is_function(given) or (callable(given) and not functions.is_tvm_object(given)):
        yield name, given
    else:
        raise InputError(
            "reference= takes a PrimFunc, an IRModule, a function of NumPy arrays, or a list or dict of "
            f"those, not {type(given).__name__}."
        )


def _on_all_arguments(reference: Callable[..., Any], interface: Interface) -> Callable[..., list[Array]]:
    """`reference` may take every argument, as a Workload's does, or only those that are not written."""
    count = len(interface.signature)
    try:
        inspect.signature(reference).bind(*range(count))
        takes_all = not isinstance(reference, np.ufunc)
    except (TypeError, ValueError):
        takes_all = False
    skipped = () if takes_all else interface.outputs or (count - 1,)

    def answers(*arrays: Array) -> list[Array]:
        with users_code("The reference failed", reference), np.errstate(all="ignore"):
            result = reference(*(each.copy() for index, each in enumerate(arrays) if index not in skipped))
            if result is None:
                raise TypeError("it returned None, not the outputs")
            return [np.asarray(each) for each in (result if isinstance(result, list | tuple) else [result])]

    return answers
