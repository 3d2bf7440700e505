"""From a suite's case to its subject: snippets become code, and TorchScript models are built once."""

import contextlib
import json
from pathlib import Path

from tunefarm.builder.cache import ArtifactCache
from tunefarm.checking.arguments import blob_name
from tunefarm.kernels.c import CKernel
from tunefarm.kernels.spec import BUILT_INS
from tunefarm.kernels.workload import Workload
from tunefarm.pool import Environment, Scratch
from tunefarm.records.lines import fingerprint
from tunefarm.studies.loading import Loader
from tunefarm.studies.session import Session
from tunefarm.studies.subjects import PythonSubject, Subject
from tunefarm.studies.suite_file import Case, Size

_C_HEADERS = ("math", "stddef", "stdint", "stdlib", "string")


class CaseLoader:
    """Paths in a suite file are relative to `folder`, its own."""

    def __init__(self, session: Session, folder: Path) -> None:
        self._session, self._folder = session, folder
        self._loader = Loader(session)
        self._scratch = session.own(Scratch())
        self._cache = ArtifactCache.at(None)

    def subject(self, case: Case) -> Subject:
        settings, name = case.settings, f"{case.benchmark}/{case.implementation}"
        python = settings.python
        if python and ("/" in python or (self._folder / python).is_dir()):
            python = str(self._folder / Path(python).expanduser())
        environment = Environment(python, settings.env)
        if settings.workload is not None:
            source = settings.workload if settings.workload in BUILT_INS else self._folder / settings.workload
            tuned = settings.tuned and self._folder / settings.tuned
            return self._loader.subject(source, case.sizes, settings.knobs, case.threads, environment, tuned)
        if settings.statement is not None and settings.language == "c":
            return self._loader.subject(self._c_workload(case, name), {}, threads=case.threads)
        order = {"name": name, "folder": str(self._folder), "setup": settings.setup, "sizes": case.sizes}
        if settings.statement is not None:
            order |= {"kind": "snippet", "statement": settings.statement}
            return PythonSubject(self._session, order, environment, case.threads)
        order |= {"kind": "model", "model": str(settings.model), "inputs": settings.inputs}
        axes = {"mode": case.mode, "direction": case.direction, "script": None}
        subject = PythonSubject(self._session, {**order, **axes}, environment, case.threads)
        if case.mode == "torchscript":
            subject.order["script"] = str(self._script(subject, case))
        return subject

    def _script(self, subject: PythonSubject, case: Case) -> Path:
        """The saved model, shared by every thread count, direction and later run."""
        beside = [
            blob_name(path.read_bytes()) for path in sorted(self._folder.glob("*.py")) if path.is_file()
        ]
        installed = subject.environment.probe().fingerprint
        key = fingerprint(
            "torchscript", case.settings.setup, case.settings.model, case.sizes, beside, installed
        )
        found = self._cache.find(key)
        if found is None:
            built = self._scratch.path / "model.pt"
            with contextlib.closing(subject.loaded(self._session.cores)) as process:
                process.call("code.save_script", str(built))
            found = self._cache.add(key, built)
            self._session.emit("built", case=case.id, artifact=str(found))
        return found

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
        path = self._scratch.path / f"{blob_name(source.encode())}.c"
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
