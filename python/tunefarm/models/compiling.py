"""A model in a worker: imported, split into tasks, compiled with any of their configurations, and checked."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tunefarm.checking.check import Array
from tunefarm.ir.graph import Graph
from tunefarm.ir.sizes import symbols
from tunefarm.kernels.tir import building
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.building import ModelBuilder
from tunefarm.models.imported import Run
from tunefarm.models.importing import imported
from tunefarm.models.loaded import timed_callable
from tunefarm.models.parts import Case, Network
from tunefarm.models.passes.pipeline import optimised
from tunefarm.models.samples import Sample
from tunefarm.models.sources import Source
from tunefarm.models.verifying import Verifier
from tunefarm.protocol.requests import Problem
from tunefarm.records.dispatch import Point
from tunefarm.records.lines import fingerprint
from tunefarm.records.results import Config
from tunefarm.shipping.networks import interface_of
from tunefarm.support import cpu, surroundings
from tunefarm.support.errors import InputError, SetupError, TunefarmError
from tunefarm.support.tools import CompileError
from tunefarm.tvm_api import compiler, targets

Choices = Mapping[str, Config]


class ModelCompiler:
    """`name` is that of the library's functions."""

    def __init__(
        self, source: Source, target: targets.Target, name: str, toolchain: Toolchain, folder: Path
    ) -> None:
        self._target, self._name, self._folder = building.complete_target(target), name, folder
        if not (c_compiler := toolchain.compiler(self._target)):
            raise SetupError("A model for another architecture is linked here. Name a --cross-compiler.")
        model = imported(source)
        used = symbols(*(extent for node in model.graph.inputs for extent in node.shape))
        self._ranges = source.ranges.only([each.name for each in used])
        self._builder = ModelBuilder(self._target, c_compiler, folder)
        self._reference, self.release = model.reference.name, model.reference.release
        with _named_failures():
            self._graph = optimised(model.graph)
            self._interface = interface_of(self._graph, model.output_names, self._ranges.limits)
            self._verifier = Verifier(model, self._graph, self._ranges, source.examples)

    def network(self) -> Network:
        verifier, machine = self._verifier, targets.machine_of(self._target)
        runs_here = machine == cpu.this_machine() and set(compiler.cpu_features(self._target)) <= set(
            cpu.here()
        )
        firsts = {tuple(sorted(point.items())): samples for point, samples in reversed(verifier.samples)}
        points = [each for each in self._ranges.timed() if tuple(sorted(each.items())) in firsts]
        timed = [
            self._case(point, verifier.whole(firsts[tuple(sorted(point.items()))])[0])
            for point in points or [verifier.samples[0][0]]
        ]
        with _named_failures():
            parts = self._builder.parts(self._graph)
        levels = [each.get("mcpu", "") for each in self._builder.targets]
        return Network(self._target, parts, self._reference, runs_here, timed, levels, self._interface)

    def compile(self, name: str, level: int) -> None:
        with _named_failures():
            self._builder.compile(name, None, level)

    def packed(self, name: str, config: Config, arrays: Mapping[int, Array]) -> dict[int, Array]:
        return self._builder.packed(name, config, arrays)

    def build(self, choices: Choices, path: Path, levels: Sequence[int]) -> None:
        with _named_failures():
            self._builder.build(self._graph, self._interface, choices, path, self._name, levels)

    def failure(self, library: Path, choices: Choices, levels: Sequence[int]) -> str:
        """What is wrong with a library that this machine can run, if anything."""

        def runnable(graph: Graph) -> Run:
            run = timed_callable(str(path := self._other(graph, choices, levels)))
            path.unlink()
            return run

        cut = self._verifier.cut
        with _named_failures():
            return self._verifier.failure(
                timed_callable(str(library)), runnable(cut.graph) if cut else None, runnable
            )

    def cases(self, library: Path, choices: Choices, levels: Sequence[int]) -> list[tuple[Path, list[Case]]]:
        """What another machine must run to check the library."""
        verifier = self._verifier
        samples = [*verifier.samples, *verifier.at_ends()]
        found = [
            (library, [self._case(point, each) for point, own in samples for each in verifier.whole(own)])
        ]
        if verifier.cut:
            cases = [self._case(point, each) for point, own in samples for each in verifier.stretched(own)]
            found.append((self._other(verifier.cut.graph, choices, levels), cases))
        return found

    def _other(self, graph: Graph, choices: Choices, levels: Sequence[int]) -> Path:
        with _named_failures():
            interface = interface_of(graph, (), self._ranges.limits)
            self._builder.build(
                graph, interface, choices, path := self._folder / "other.so", levels=levels[:1]
            )
        return path

    def _case(self, point: Point, sample: Sample) -> Case:
        arguments, blobs = sample.described()
        problem = Problem(
            key=fingerprint("model", sorted(blobs), self._target),
            arguments=arguments,
            threads=self._target["num-cores"],
            machine=targets.machine_of(self._target),
            cpu_features=compiler.cpu_features(self._target),
        )
        return Case(problem, blobs, point)


@contextlib.contextmanager
def _named_failures() -> Iterator[None]:
    try:
        yield
    except TunefarmError:
        raise
    except (OSError, MemoryError, CompileError) as error:  # The C compiler gets only our own code.
        raise surroundings.MachineFault(
            f"Cannot write the model's library: {surroundings.explained(error)}"
        ) from error
    except Exception as error:
        raise InputError(f"TVM cannot compile and run the model: {str(error).strip()[:1000]}") from error
