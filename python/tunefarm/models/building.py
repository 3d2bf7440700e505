"""From a model's graph to a library that stands alone. This runs in a worker."""

import pickle
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tunefarm.checking.check import Array
from tunefarm.codegen.spaces import Match
from tunefarm.ir.graph import VIEWS, Graph
from tunefarm.ir.sizes import Extent, symbols
from tunefarm.kernels.tir import building, generated
from tunefarm.kernels.tir.kernel import UNTUNED
from tunefarm.models.kernel import at_typical_sizes, space_of, without
from tunefarm.models.parts import Part
from tunefarm.models.passes.grouping import find_groups
from tunefarm.records.results import Config
from tunefarm.shipping import linking, networks
from tunefarm.shipping.entry import Launch
from tunefarm.shipping.interface import Interface
from tunefarm.support.tools import Command
from tunefarm.tvm_api import compiler, relax_graph, scheduling, sizes, targets
from tunefarm.tvm_api.functions import estimate_flops, normalised
from tunefarm.tvm_api.graph_kernels import Group, function_of

_MOST_GROWTH = 0.17  # Of a ranged or a large model's weights, by packing.
_LARGE_BYTES = 1 << 30
_FREE_GROWTH_BYTES = 4 << 20


class ModelBuilder:
    """Each kernel is compiled once for each configuration, so a later library costs little but a link.

    Level 0 is the target's own code. The later levels are for older CPUs, and have the analytic choices.
    """

    def __init__(self, target: targets.Target, c_compiler: Command, folder: Path) -> None:
        older = targets.older_than(target, compiler.cpu_features(target))
        self.targets = [target, *map(building.complete_target, older)]
        self._compiler, self._folder = c_compiler, folder
        self._parts: dict[str, Part] = {}
        self._by_hash: dict[tuple[int, tuple[int, ...]], list[tuple[Any, Part]]] = defaultdict(list)
        self._sizes: dict[str, list[Extent]] = {}  # What each part takes after its tensors.
        self._left_out: dict[str, tuple[str, ...]] = {}
        self._calls: dict[Graph, list[tuple[Part, Group]]] = {}
        self._objects: dict[tuple[str, int, bytes], list[Path]] = {}

    def parts(self, graph: Graph) -> list[Part]:
        """Equal functions with constants in the same places are one part. A profile has this order."""
        if graph not in self._calls:
            groups = [each for each in find_groups(graph) if each.nodes[-1].op not in VIEWS]
            parts = {name: self._part(each) for name, each in {n.name: n for n in groups}.items()}
            self._calls[graph] = [(parts[each.name], each) for each in groups]
            if len(self._calls) == 1:
                self._limit_growth(
                    self._calls[graph], bool(symbols(*(n for node in graph.inputs for n in node.shape)))
                )
        return [
            replace(part, weight=n, left_out=self._left_out.get(part.name, ()))
            for part, n in Counter(part for part, _ in self._calls[graph]).items()
        ]

    def build(
        self,
        graph: Graph,
        interface: Interface,
        choices: Mapping[str, Config],
        path: Path,
        name: str = "model",
        levels: Sequence[int] = (0,),
    ) -> None:
        """A part that has no choice gets its analytic one."""
        parts = [each.name for each in self.parts(graph)]
        kernels = [(part, None if level else choices.get(part), level) for level in levels for part in parts]
        # The oldest level goes first, since the linker keeps the first copy of TVM's helpers for float16.
        objects = [path for kernel in reversed(kernels) for path in self.compile(*kernel)]
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            folder, weights = Path(scratch), networks.Weights(Path(scratch))
            launch = Launch(
                declarations="".join(f"PackedFunction {_function(part, n)};\n" for part, _, n in kernels),
                machine=targets.machine_of(self.targets[0]),
                levels=[compiler.cpu_features(self.targets[level]) for level in levels],
                threads=self.targets[0]["num-cores"],
            )
            steps = [self._steps(graph, {} if level else choices, level, weights) for level in levels]
            launch = networks.with_run_function(launch, interface, graph, steps, weights)
            objects += weights.objects(self._compiler)
            program = relax_graph.machine_program(graph.inputs, graph.results, graph.nesting)
            (stored := folder / "machine.bin").write_bytes(program)
            objects.append(networks.included(self._compiler, stored, "__tvm_ffi__library_bin", ".rodata"))
            shutil.move(linking.link(name, interface, launch, folder, self._compiler, objects), path)

    def compile(self, name: str, config: Config | None, level: int = 0) -> list[Path]:
        if (key := (name, level, msgspec.json.encode(config))) not in self._objects:
            function, folder = self._scheduled(name, config, level), Path(tempfile.mkdtemp(dir=self._folder))
            symbol = _function(name, level).removeprefix("__tvm_ffi_")
            self._objects[key] = relax_graph.compile_kernel(function, symbol, self.targets[level], folder)
        return self._objects[key]

    def packed(self, name: str, config: Config, arrays: Mapping[int, Array]) -> dict[int, Array]:
        """Those of a part's constants that the configuration does not take as they are."""
        packed = {position: self._pack(name, config, 0, position, each) for position, each in arrays.items()}
        return {position: each for position, each in packed.items() if each is not arrays[position]}

    def _part(self, group: Group) -> Part:
        function = normalised(function_of(group))
        constants = tuple(at for at, each in enumerate(group.parameters) if each.is_constant)
        alike = self._by_hash[compiler.program_hash(function), constants]
        if known := next((part for other, part in alike if compiler.same_program(function, other)), None):
            return known
        name = group.name + f"_{len(self._parts)}" * (group.name in self._parts)  # From another graph.
        flops = estimate_flops(compiler.as_module(at_typical_sizes(function))) or 0.0
        self._parts[name] = part = Part(name, 0, constants, flops, pickle.dumps(function))
        self._sizes[name] = [each for each in sizes.shapes_of(function) if not isinstance(each, tuple)]
        alike.append((function, part))
        return part

    def _limit_growth(self, calls: Sequence[tuple[Part, Group]], is_ranged: bool) -> None:
        """Winograd's method makes weights up to four times as large. Small ones go first, and gain most.

        Strassen's gains less for its room, and is left out.
        """
        arrays = {part: {at: group.parameters[at].data for at in part.constants} for part, group in calls}
        sizes = {part: sum(each.nbytes for each in own.values()) for part, own in arrays.items()}
        counts = Counter(part for part, _ in calls)
        total = sum(sizes[part] for part, _ in calls)
        if not is_ranged and total < _LARGE_BYTES:
            return
        room = max(_MOST_GROWTH * total, _FREE_GROWTH_BYTES)
        for part in sorted(sizes, key=sizes.__getitem__):
            space, growth = self._space(part.name, 0), {}
            methods = space.knobs.get("method", []) if space else []
            for method in (each for each in methods if "winograd" in each):
                config = {generated.GENERATOR: generated.GENERATOR_VERSION, "method": method}
                packed = sum(self._pack(part.name, config, 0, *each).nbytes for each in arrays[part].items())
                growth[method] = counts[part] * (packed - sizes[part])
            taken = next((growth.get(each, 0) for each in methods if growth.get(each, 0) <= room), 0)
            self._left_out[part.name] = tuple(
                each for each in methods if growth.get(each, 0) > taken or "strassen" in each
            )
            room -= taken

    def _steps(
        self, graph: Graph, choices: Mapping[str, Config], level: int, weights: networks.Weights
    ) -> list[networks.Step]:
        """The weights are packed one at a time, so that only one is ever in memory twice."""
        steps, places = [], {each.name: at for at, each in enumerate(self.parts(graph))}
        for part, group in self._calls[graph]:
            tensors = [*group.parameters, group.nodes[-1]]
            for at in part.constants:
                tensors[at] = weights.add(
                    self._pack(part.name, choices.get(part.name), level, at, tensors[at].data)
                )
            function, extents = _function(part.name, level), tuple(self._sizes[part.name])
            steps.append(networks.Step(function, tuple(tensors), extents, places[part.name]))
        return steps

    def _pack(self, name: str, config: Config | None, level: int, position: int, array: Array) -> Array:
        space = self._space(name, level)
        if space is None or not (config is None or generated.is_generated(config)):
            return array
        packed: Array = space.pack(space.first | (config or {}), position, array)
        return packed

    def _space(self, name: str, level: int) -> Match | None:
        part = self._parts[name]
        space = space_of(part.function, part.constants, msgspec.json.encode(self.targets[level]))
        return without(space, self._left_out.get(name, ()))

    def _scheduled(self, name: str, config: Config | None, level: int) -> Any:
        space, function = self._space(name, level), pickle.loads(self._parts[name].function)
        if config == UNTUNED or (config is None and space is None):
            return function
        if config is None or generated.is_generated(config):
            return generated.generate(space, config or {})["main"]
        return (
            scheduling.Scheduler(compiler.as_module(function), self.targets[0], None)
            .apply(config)
            .mod["main"]
        )


def _function(name: str, level: int) -> str:
    return f"__tvm_ffi_level{level}_{name}"
