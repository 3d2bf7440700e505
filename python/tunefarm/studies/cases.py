"""From a suite's case to its candidate: snippets become code, and TorchScript models are built once."""

import json
from pathlib import Path

from tunefarm.builder.worker import ArtifactCache
from tunefarm.kernels.c import CKernel
from tunefarm.kernels.spec import BUILT_INS
from tunefarm.kernels.workload import Workload
from tunefarm.pool import Scratch
from tunefarm.records.lines import digest, fingerprint
from tunefarm.studies.candidates import StudyCandidate
from tunefarm.studies.loading import Place, load_code, load_workload, place_of
from tunefarm.studies.study import Study
from tunefarm.studies.suite_file import Case, Size

_C_HEADERS = ("math", "stddef", "stdint", "stdlib", "string")


class CaseLoader:
    """Paths in a suite file are relative to `folder`, its own."""

    def __init__(self, study: Study, folder: Path) -> None:
        self._study, self._folder = study, folder
        self._scratch = study.enter_context(Scratch())
        self._cache = ArtifactCache.at(None)

    def load(self, case: Case) -> StudyCandidate:
        study, settings, name = self._study, case.settings, f"{case.benchmark}/{case.implementation}"
        python = settings.python
        if python and ("/" in python or (self._folder / python).is_dir()):
            python = str(self._folder / Path(python).expanduser())
        place = place_of(python, settings.env)
        if settings.workload is not None:
            source = settings.workload if settings.workload in BUILT_INS else self._folder / settings.workload
            tuned = settings.tuned and self._folder / settings.tuned
            return load_workload(study, source, case.sizes, settings.knobs, case.threads, place, tuned)
        if settings.statement is not None and settings.language == "c":
            return load_workload(study, self._c_workload(case, name), {}, threads=case.threads)
        order = {"name": name, "folder": str(self._folder), "setup": settings.setup, "sizes": case.sizes}
        if settings.statement is not None:
            order |= {"kind": "snippet", "statement": settings.statement}
            return load_code(study, order, place, case.threads)
        order |= {"kind": "model", "model": str(settings.model), "inputs": settings.inputs}
        axes = {"mode": case.mode, "direction": case.direction, "script": None}
        model = load_code(study, {**order, **axes}, place, case.threads)
        if case.mode == "torchscript":
            model.order["script"] = self._script(model, case, place).read_bytes()
        return model

    def _script(self, model: StudyCandidate, case: Case, place: Place) -> Path:
        """The saved model, shared by every thread count, direction and later run."""
        beside = [digest(path.read_bytes()) for path in sorted(self._folder.glob("*.py")) if path.is_file()]
        installed = self._study.environment(place, 1).fingerprint
        key = fingerprint(
            "torchscript", case.settings.setup, case.settings.model, case.sizes, beside, installed
        )
        if (found := self._cache.find(key)) is None:
            found = self._cache.add(key, self._study.read(model, "script"), ".pt")
            self._study.emit("built", case=case.id, artifact=str(self._cache.folder / found.artifact))
        return self._cache.folder / found.artifact

    def _c_workload(self, case: Case, name: str) -> Workload:
        settings = case.settings

        def part(title: str, text: str) -> str:
            return f"#line 1 {json.dumps(f'{name} ({title})')}\n{text}\n"

        source = "".join(f"#include <{header}.h>\n" for header in _C_HEADERS)
        source += "".join(_c_constant(size, value) for size, value in case.sizes.items())
        source += part("declarations", settings.declarations)
        source += (
            f"__attribute__((constructor)) static void set_up(void) {{\n{part('setup', settings.setup)};}}\n"
        )
        source += f"void statement(void) {{\n{part('statement', settings.statement or '')};}}\n"
        path = self._scratch.path / f"{digest(source.encode())}.c"
        path.write_text(source, encoding="utf-8")
        kernel = CKernel(path, "statement", flags=settings.flags)
        return Workload(name, kernel, inputs=lambda rng: [])


def _c_constant(name: str, value: Size) -> str:
    """Not a macro where that can be helped: one called `n` would rewrite later headers."""
    if isinstance(value, int):
        return f"enum {{ {name} = {value} }};\n"
    return (
        f"static const double {name} = {value!r};\n"
        if isinstance(value, float)
        else f"#define {name} {value}\n"
    )
