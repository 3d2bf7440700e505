"""The knobs of a program with contractions, and the order in which its parts run."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, replace
from functools import partial

from tunefarm.codegen.contractions.attention import attention_method, is_worth_fusing
from tunefarm.codegen.contractions.attention_pattern import Attention, find_attention
from tunefarm.codegen.contractions.bands import in_bands
from tunefarm.codegen.contractions.direct import direct_methods
from tunefarm.codegen.contractions.dots import dot_methods
from tunefarm.codegen.contractions.fast_gemm import fast_gemm_methods
from tunefarm.codegen.contractions.methods import Method, Settings
from tunefarm.codegen.contractions.packed import packed_methods
from tunefarm.codegen.contractions.phases import phase_methods
from tunefarm.codegen.contractions.recognition import Contraction, Fused, find_contractions
from tunefarm.codegen.contractions.regimes import over_range
from tunefarm.codegen.contractions.streams import stream_methods
from tunefarm.codegen.contractions.winograd import winograd_methods
from tunefarm.codegen.cpu import Cpu
from tunefarm.codegen.parts import Config, Part
from tunefarm.ir.dataflow import Program, Stage
from tunefarm.ir.expressions import Buffer, reads
from tunefarm.ir.statements import Body

# Methods that are estimated to be this many times slower than the best are left out.
SLOWEST_RIVAL = 2.0
KNOBS = {
    "tile": [0, 1, 2],
    "depth": [25, 50, 100, 200],
    "width": [25, 50, 100, 200, 400],
    "height": [50, 100, 200],
    "prefetch": [0, 1, 2],
}


def contraction_part(
    program: Program, cpu: Cpu, constants: Collection[Buffer], other_stages: Callable[[Program, Cpu], Part]
) -> Part | None:
    """None if the program has no contraction. `other_stages` makes the parts for the rest."""
    found = find_contractions(program)
    if not found:
        return None
    steps = _steps(program, found)
    parts = []
    fused: dict[int, range] = {}  # For a step that attention can end in, the steps that it does the work of.
    for n, step in enumerate(steps):
        elsewhere = {each for other in steps if other is not step for each in _inputs(other)}
        if isinstance(step, Contraction):
            attention = _attention(program, steps, n)
            fused |= {n: range(n - 2, n)} if attention else {}
            parts.append(_part(step, cpu, set(constants) - elsewhere, attention))
        else:
            written = [each for stage in step for each in stage.outputs]
            outside = [each for each in _inputs(step) if each not in written]
            outside += [each for each in written if each in elsewhere or each in program.parameters]
            parts.append(other_stages(Program(tuple(outside), tuple(step)), cpu))
    shared = [
        each
        for each in program.temporaries
        if any(each in _inputs(step) and each not in _outputs(step) for step in steps)
        or any(isinstance(step, Contraction) and step.output is each for step in steps)
    ]
    prefixes = [""] if len(parts) == 1 else [f"part{n}_" for n in range(len(parts))]
    named = list(zip(prefixes, parts, strict=True))

    def emit(body: Body, config: Config) -> None:
        skipped = [m for n in fused if config[prefixes[n] + "method"] == "attention" for m in fused[n]]
        for buffer in shared:
            if not any(buffer in _outputs(steps[n]) for n in skipped):
                body.allocate(buffer)
        for n, (prefix, part) in enumerate(named):
            if n not in skipped:
                part.emit(body, {name: config[prefix + name] for name in part.knobs})

    knobs = {prefix + name: values for prefix, part in named for name, values in part.knobs.items()}
    return Part(
        knobs, {prefix + name: each for prefix, part in named for name, each in part.first.items()}, emit
    )


def _inputs(step: Contraction | list[Stage]) -> list[Buffer]:
    if isinstance(step, Contraction):
        return [each.buffer for each in reads(step.result, *(operand.value for operand in step.operands))]
    return list(dict.fromkeys(each for stage in step for each in stage.inputs))


def _outputs(step: Contraction | list[Stage]) -> list[Buffer]:
    return (
        [step.output] if isinstance(step, Contraction) else [each for stage in step for each in stage.outputs]
    )


def _steps(program: Program, found: list[Fused]) -> list[Contraction | list[Stage]]:
    """Contractions, and between them the runs of other stages whose outputs are still needed."""
    contractions = {each.last: each.contraction for each in found}
    absorbed = {stage for each in found for stage in each.absorbed}
    needed = set(program.parameters)
    steps: list[Contraction | list[Stage]] = []
    for stage in reversed(program.stages):
        if needed.isdisjoint(stage.outputs) or (stage in absorbed and stage not in contractions):
            continue
        if stage in contractions:
            steps.insert(0, contractions[stage])
        elif steps and isinstance(steps[0], list):
            steps[0].insert(0, stage)
        else:
            steps.insert(0, [stage])
        needed.update(_inputs(steps[0]))
    return steps


def _attention(program: Program, steps: list[Contraction | list[Stage]], last: int) -> Attention | None:
    """If it ends in this step, and nothing else needs its scores or weights."""
    match steps[: last + 1]:
        case [*_, Contraction() as first, list() as between, Contraction() as second]:
            if found := find_attention(first, between, second):
                needed = {
                    *program.parameters,
                    *found.inputs,
                    *(b for step in steps[last + 1 :] for b in _inputs(step)),
                }
                return found if needed.isdisjoint([first.output, *_outputs(between)]) else None
    return None


def methods_for(problem: Contraction, cpu: Cpu, constants: Collection[Buffer]) -> list[Method]:
    """The most promising first."""
    packable = set(constants) - {each.buffer for each in reads(problem.result)}

    def methods(each: Contraction, packable: Collection[Buffer]) -> Iterator[Method]:
        yield from in_bands(each, cpu, packable, packed_methods)
        yield from fast_gemm_methods(each, cpu, packable)
        yield from direct_methods(each, cpu)
        yield from dot_methods(each, cpu)
        yield from stream_methods(each, cpu)
        yield from winograd_methods(each, cpu, packable)

    found = [*methods(problem, packable), *phase_methods(problem, cpu, packable, methods)]
    return sorted(found, key=lambda method: (method.must_win, method.cost))


def _part(problem: Contraction, cpu: Cpu, constants: Collection[Buffer], attention: Attention | None) -> Part:
    found = over_range(problem, cpu, partial(methods_for, cpu=cpu, constants=constants))
    # Stored knobs may name any method that is near the best of the usual ones.
    usual = next(each.cost for each in found if each.is_usual)
    methods = {
        each.name: each
        for each in found
        if not each.cost > (usual if each.must_win else SLOWEST_RIVAL * usual)
    }
    if attention:
        whole = {
            "attention": attention_method(
                attention, cpu, partial(methods_for, cpu=replace(cpu, threads=1), constants=())
            )
        }
        methods = whole | methods if is_worth_fusing(attention) else methods | whole

    def emit(body: Body, config: Config) -> None:
        methods[config["method"]].emit(body, Settings(**{name: config[name] for name in KNOBS}))

    return Part(
        {"method": list(methods), **KNOBS}, {"method": next(iter(methods)), **asdict(Settings())}, emit
    )
