"""A winner's code for the older CPUs of its architecture."""

import logging
import platform
import re
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from tunefarm.apply.rebuild import Rebuilder, TraceOrder, trace_of
from tunefarm.builder.worker import Order
from tunefarm.kernels.c import PORTABLE
from tunefarm.kernels.spec import CandidateOrder
from tunefarm.kernels.tir.logged import GeneratedOrder
from tunefarm.protocol.requests import mismatch
from tunefarm.records.lines import Trial
from tunefarm.records.results import ALIGNMENT_CAVEAT
from tunefarm.session.pipeline import Pipeline
from tunefarm.shipping.interface import ALIGNMENT
from tunefarm.shipping.kernels import LibraryOrder
from tunefarm.support import cpu
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import targets

# No flag keeps these from using newer instructions, and a check on this CPU would not notice.
_OWN_INSTRUCTIONS = re.compile(rb"\b(?:__)?(?:target|asm)(?:__)?(?:\s+\w*volatile\w*)?\s*\(")


def with_older_levels(
    library: LibraryOrder, trial: Trial, rebuilder: Rebuilder, pipeline: Pipeline
) -> LibraryOrder:
    """Each level is checked as the winner was. One that fails is left out, with a warning."""
    if library.target["kind"] in targets.ACCELERATORS:
        raise InputError(f"--portable is for CPU kernels, and this one is for {library.target['kind']}.")
    if library.interface.constants:
        raise InputError(
            "Constants are packed for one CPU. Tune with an older --target, or without constants=."
        )
    launch, failures = library.launch, []
    choices = [(f"level == 0 && ({when})", order) for when, order in library.choices]
    for target in targets.older_than(library.target, launch.levels[0]):
        for order in _orders(trial, rebuilder, target):
            failure, caveats = _tried(order, trial, rebuilder, pipeline)
            if not failure:
                choices.append((f"level == {len(launch.levels)}", order))
                features = cpu.of_level(target["mcpu"]) if target["mcpu"] in cpu.X86_LEVELS else ()
                alignment = ALIGNMENT if ALIGNMENT_CAVEAT in caveats else launch.alignment
                launch = replace(launch, levels=(*launch.levels, features), alignment=alignment)
                break
        else:
            failures.append(f"The library cannot serve {target['mcpu']}: {failure}")
    if failures and launch is library.launch:
        raise InputError(f"{failures[0]} Export it without --portable.")
    for failure in failures:
        logging.getLogger("tunefarm").warning("%s", failure)
    return replace(library, launch=launch, choices=choices)


def _orders(trial: Trial, rebuilder: Rebuilder, target: targets.Target) -> Iterator[Order]:
    """The most promising first. A generated program names its CPU's instructions, so it is generated anew."""
    if rebuilder.info.module:
        info = msgspec.structs.replace(rebuilder.info, target=target)
        yield GeneratedOrder(info, {}, {})
        if (trace := trace_of(trial)) and "Tensorize" not in str(trace):
            yield TraceOrder(info, trace, False)
        yield TraceOrder(info, [[], []], False)
        return
    order = rebuilder.order(trial, as_timed=False)
    assert isinstance(order, CandidateOrder)
    texts = [*order.spec.files.values(), *([order.code.text.encode(errors="replace")] if order.code else ())]
    if any(map(_OWN_INSTRUCTIONS.search, texts)):
        raise InputError("The kernel has assembly or a target attribute, so it cannot be made portable.")
    target = {**target, PORTABLE: True} if target["kind"] == "c" else target
    yield msgspec.structs.replace(order, spec=msgspec.structs.replace(order.spec, target=target))


def _tried(
    order: Order, trial: Trial, rebuilder: Rebuilder, pipeline: Pipeline
) -> tuple[str, tuple[str, ...]]:
    """What is wrong with it, if anything, and its caveats."""
    if (build := pipeline.builder.submit(order).result()).filename is None:
        return build.error_msg or "It does not build.", ()
    has_problem = rebuilder.task or rebuilder.info.module
    if not has_problem or mismatch(rebuilder.case[0], platform.node(), cpu.this_machine(), cpu.here()):
        return "", (ALIGNMENT_CAVEAT,)
    if interface := build.recipe.get("interface"):  # Shipped code repacks its own weights.
        build = msgspec.structs.replace(
            build, recipe={"interface": msgspec.structs.replace(interface, layouts=())}
        )
    rebuilder.answer_on(pipeline)
    verdict = pipeline.examiner.check(rebuilder.job(trial, build))
    return (verdict.failure.error_msg if verdict.failure else ""), verdict.caveats
