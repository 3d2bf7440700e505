"""The public surface as plain facts, for test_surface.py. Run as a script, it adds to the snapshot.

A subject, such as `python tune` or `json log best`, has a set of facts. For an argument they are `name`
(it may be given by name), `name@0` (by position) and `name?` (it may be left out). `name!` is no promise
but its opposite: callers must give it.
"""

import ast
import dataclasses
import enum
import functools
import inspect
import json
import re
import subprocess
import tempfile
import typing
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import msgspec
import typer

import tunefarm
import tunefarm.metaschedule
import tunefarm.pool
from support import ROOT, TUNEFARM, cli_json
from tunefarm.cli.app import build_app
from tunefarm.report.network import network_json
from tunefarm.report.tuning import replay_json, tuning_json
from tunefarm.runner.base import Runner
from tunefarm.studies import suite_file

SAMPLES = ROOT / "tests/python/samples"
SNAPSHOT = SAMPLES / "surface.json"
REFERENCE = ROOT / "docs/python.md"
SOURCE = ROOT / "python/tunefarm"

# Their keys are the user's data, not ours.
_DATA = {"config", "sizes", "statuses", "errors", "knobs", "members", "target", "tied"}
_INTERNAL = {"self", "build_pool", "home", "ranges"}  # Arguments that only we pass.


def entries():
    """The reference's entries, each name with its signature or None, and with the text about it."""
    found = {}
    for item in re.findall(r"^- (`.*(?:\n  .*)*)", REFERENCE.read_text(), re.MULTILINE):
        heads, _, text = " ".join(item.split()).partition("`: ")
        for name, arguments in re.findall(r"`([\w.]+)(\(.*?\))?`", f"{heads}`"):
            found[name] = (arguments or None, text)
    return found


def resolve(name):
    """What the reference's `name` is. None stands for a field or an attribute that instances get."""
    first, *rest = name.split(".")
    found = results().get(first) or getattr(tunefarm, first)
    for part in rest:
        owner = getattr(found, "_cls", found)  # TVM wraps a plug-in's class.
        if part in fields(owner) or (inspect.isclass(owner) and _assigns(owner, part)):
            return None
        found = getattr(owner, part)
    return getattr(found, "_cls", found)


def _assigns(cls, name):
    sources = (inspect.getsource(each) for each in cls.__mro__ if each.__module__.startswith("tunefarm"))
    return any(re.search(rf"self\.{name}\b[\w, .]*(:.*)? = ", source) for source in sources)


def fields(cls):
    if not (dataclasses.is_dataclass(cls) or hasattr(cls, "__struct_fields__")):
        return {}
    return typing.get_type_hints(cls)


@functools.cache
def results():
    """By name, the record types that public functions and methods hand out."""
    found = {}

    def visit(hint):
        for each in typing.get_args(hint):
            visit(each)
        if fields(hint) and hint.__name__ not in found and hint is not tunefarm.Task:
            found[hint.__name__] = hint
            for each in fields(hint).values():
                visit(each)

    functions = [each for name in tunefarm.__all__ if inspect.isfunction(each := getattr(tunefarm, name))]
    functions += [tunefarm.Log.best, tunefarm.Log.summary, tunefarm.Log.failures, tunefarm.LocalFarm.status]
    for function in [*functions, tunefarm.LocalBuilder.build, tunefarm.pool.Environment.probe]:
        visit(typing.get_type_hints(function)["return"])
    visit(tunefarm.Progress)
    return found


def members(cls):
    """A result's fields and properties."""
    return {*fields(cls), *(name for name, each in vars(cls).items() if isinstance(each, property))}


def parameters(function):
    found = [each for each in inspect.signature(function).parameters.values() if each.name not in _INTERNAL]
    if found and found[-1].name == "timing" and found[-1].kind is inspect.Parameter.VAR_KEYWORD:
        found[-1:] = parameters(Runner)
    elif found and found[-1].name == "choice":
        defaults = {"key": None, "objective": None, "limits": ()}
        found[-1:] = [
            inspect.Parameter(name, found[-1].KEYWORD_ONLY, default=each) for name, each in defaults.items()
        ]
    return found


def signature_text(function):
    """As the reference spells it: no types, and `...` for a default that is not plain data."""
    shown = []
    for each in parameters(function):
        plain = each.default is each.empty or isinstance(each.default, int | float | str | tuple | None)
        shown.append(each.replace(annotation=each.empty, default=each.default if plain else ...))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...").replace("'", '"')


def python_surface():
    surface = {f"python {name}": members(cls) for name, cls in results().items()}
    for module in (tunefarm, tunefarm.pool, tunefarm.metaschedule):
        surface[f"python {module.__name__}"] = set(module.__all__)
    for name, (arguments, _) in entries().items():
        found = resolve(name)
        facts = surface.setdefault(f"python {name}", set())
        if isinstance(found, enum.EnumType):
            facts |= {f"{each.name}={each.value}" for each in found}
        elif inspect.isclass(found) and issubclass(found, BaseException):
            facts |= {base.__name__ for base in found.__mro__[1:-3]}
        if arguments:
            surface[f"python {name}()"] = set(argument_facts(found))
    return surface


def argument_facts(function):
    for position, each in enumerate(parameters(function)):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "*" if each.kind is each.VAR_POSITIONAL else "**"
            continue
        if each.kind is not each.POSITIONAL_ONLY:
            yield each.name
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{each.name}@{position}"
        yield each.name + ("!" if each.default is each.empty else "?")


def command_surface():
    """Flags and arguments, whose names are also the keys of a settings file; and a suite file's keys."""
    surface = {"toml suite": {*fields(suite_file.Implementation)}}

    def visit(path, command):
        facts = surface[f"command {path}"] = set()
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            facts |= {f"{each.name}@{arguments.index(each)}"} if each in arguments else {*each.opts}
            facts.add(each.opts[0] + ("!" if each.required else "?"))
        for name, inner in getattr(command, "commands", {}).items():
            visit(f"{path} {name}", inner)

    visit("tunefarm", typer.main.get_command(build_app()))
    return surface


def _keys(value, prefix=""):
    """Every key as a dotted path. Lists add nothing to a path."""
    if isinstance(value, list | tuple):
        return {key for each in value for key in _keys(each, prefix)}
    found = set()
    for key, each in value.items() if isinstance(value, dict) else ():
        found |= {f"{prefix}{key}"} | (set() if key in _DATA else _keys(each, f"{prefix}{key}."))
    return found


def _example(hint, within=()):
    """A value of the type with every optional part present, which no single real run gives."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if fields(hint):
        return hint(**{name: _example(each, (*within, hint)) for name, each in fields(hint).items()})
    if origin is dict:
        return {"*": _example(arguments[1], within)} if fields(arguments[1]) else {}
    if origin is tuple and ... not in arguments:
        return [_example(each, within) for each in arguments]
    if origin in (list, tuple):
        return [] if arguments[0] in within else [_example(arguments[0], within)]
    if origin is typing.Literal:
        return arguments[0]
    if arguments:
        return None if arguments[0] in within else _example(arguments[0], within)
    return "text" if hint is str else 1


def _shape(name):
    return _keys(msgspec.to_builtins(_example(results()[name])))


def json_surface():
    """What the commands print: from a real run where the keys are the same in every run."""
    printed_whole = {"compare": "Comparison", "suite": "SuiteResult", "scale": "ScaleResult"}
    printed_whole |= {"export": "Export", "status": "FarmStatus", "log summary": "Summary"}
    surface = {f"json {command}": _shape(name) for command, name in printed_whole.items()}
    printed = {
        "tune": tuning_json(_example(results()["TuneResult"])),
        "tune MODEL.onnx": network_json(_example(results()["ModelResult"])),
        "replay": replay_json(_example(results()["ReplayResult"])),
    }
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(cli_json, cwd=folder)
        workload, sample = ROOT / "configs/workloads/double.py", SAMPLES / "log-v1.jsonl"
        run("tune", workload, "--trials", 1, "--log", "own.jsonl")
        printed |= {
            "measure": run("measure", workload, workload.with_suffix(".c")),
            "check": run("check", workload),
            "remeasure": run("remeasure", "own.jsonl"),
            "repro": run("repro", "own.jsonl"),
            "report": run("report", sample),
            "certs": run("certs", "certs"),
            "log best": run("log", "best", sample),
            "log failures": run("log", "failures", sample),
            "log merge": run("log", "merge", sample, "-o", "merged.jsonl"),
            "log convert": run("log", "convert", sample, "-o", "table.csv"),
        }
    printed["check"]["baseline"] = None  # A configuration.
    return surface | {f"json {name}": _keys(msgspec.to_builtins(value)) for name, value in printed.items()}


def farm_surface():
    with ExitStack() as stack:

        def serve(*arguments):
            command = [*TUNEFARM, *arguments, "--host", "127.0.0.1", "--port", "0", "--json"]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            return json.loads(server.stdout.readline())

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(route, body=None):
            headers = {"Authorization": f"Bearer {service['token']}"}
            with direct.open(
                urllib.request.Request(service["url"] + route, body, headers), timeout=120
            ) as reply:
                return json.load(reply)

        def get(route):
            with direct.open(f"http://127.0.0.1:{tracker['http_port']}{route}", timeout=30) as reply:
                return reply.read().decode()

        tracker = serve("tracker", "--silent", "--http-port", "0")
        address = f"127.0.0.1:{tracker['port']}"
        device = serve("device", "--silent", "--tracker", address, "--key", "board")
        doctor = cli_json("doctor", "--tracker", address)
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log.jsonl")
        service = serve("serve", ROOT / "configs/workloads/double.py", "--log", log)
        posted = ask("/v1/workloads/double/candidates", b'{"config": {"TILE": 16}}')
        served = {route: ask(f"/v1/workloads{route}") for route in ("", "/double/best")}
        routes = ask("/openapi.json")["paths"]
        pages = {route: get(route) for route in ("/", "/status.json", "/metrics", "/healthz")}
    return {
        "farm tracker --json": _keys(tracker),
        "farm device --json": _keys(device),
        "farm doctor --json": _keys(doctor),
        "farm serve --json": _keys(service),
        "farm serve routes": set(routes),
        "farm serve workloads": _keys(served[""]),
        "farm serve candidates": _keys(posted),
        "farm serve best": _keys(served["/double/best"]),
        "farm routes": set(pages),
        "farm /status.json": set(json.loads(pages["/status.json"])),
        "farm /metrics": set(re.findall(r"^# TYPE (tunefarm_\w+)", pages["/metrics"], re.MULTILINE)),
    }


def event_surface():
    """Read from the source, since several events need valgrind, PyTorch or a failure."""
    surface = {}
    for path in [*SOURCE.glob("studies/*.py"), *SOURCE.glob("cli/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(func=ast.Attribute(attr="emit"), args=[ast.Constant(name)]):
                    surface[f"event {name}"] = {each.arg for each in node.keywords if each.arg}
                case ast.Dict(keys=[ast.Constant("event"), *keys], values=[ast.Constant(name), *_]):
                    surface[f"event {name}"] = {key.value for key in keys if key}
    surface["event case"] |= _shape("CaseResult")
    surface["event point"] |= _shape("Point")
    return surface


PARTS = {
    ("python",): python_surface,
    ("command", "toml"): command_surface,
    ("json",): json_surface,
    ("farm",): farm_surface,
    ("event",): event_surface,
}


def stored(kinds):
    snapshot = json.loads(SNAPSHOT.read_text())
    return {subject: set(facts.split()) for subject, facts in snapshot.items() if subject.split()[0] in kinds}


def breaks(promised, present):
    """What would fail a caller who relies on `promised`."""
    found = [f"{subject} is gone" for subject in promised if subject not in present]
    for subject in promised.keys() & present.keys():
        before, now = promised[subject], present[subject]
        found += [f"{subject} has lost {fact}" for fact in before - now if not fact.endswith("!")]
        found += [f"{subject} now requires {fact[:-1]}" for fact in now - before if fact.endswith("!")]
    return sorted(found)


def update():
    snapshot = {}
    for kinds, survey in PARTS.items():
        present = survey()
        if broken := breaks(stored(kinds), present):
            raise SystemExit("\n".join(["The snapshot only grows. Restore these first:", *broken]))
        snapshot |= {subject: " ".join(sorted(facts)) for subject, facts in present.items()}
    SNAPSHOT.write_text(json.dumps(snapshot, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    update()
