"""TVMScript and scheduled modules that stand in for a TirKernel's function. This loads TVM's compiler."""

import base64
import lzma
import traceback
from typing import Any

from tunefarm.kernels.python_source import FILENAME, parsed
from tunefarm.records.code import Code
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError
from tunefarm.support.tools import CompileError
from tunefarm.tvm_api import compiler, functions, script

_MAX_MODULE_BYTES = 256 << 20


def code_of(given: Any) -> tuple[Code, str]:
    """A PrimFunc, IRModule or Schedule as Code, and a hash that ignores its variables' names."""
    module = compiler.as_module(script.unwrapped(given))
    packed = base64.b64encode(lzma.compress(compiler.to_json(module).encode(), preset=1)).decode()
    return Code(text=packed, is_module=True), f"{compiler.program_hash(module) % (1 << 64):016x}"


def module_of(code: Code, knobs: Config, original: Any) -> Any:
    """Raises CompileError unless it takes the arguments that `original` takes."""
    if code.is_module:
        packed = base64.b64decode(code.text)
        given = compiler.from_json(lzma.LZMADecompressor().decompress(packed, _MAX_MODULE_BYTES).decode())
    else:
        given = _defined_by(code.text, knobs)
    try:
        module = compiler.as_module(given)
    except InputError as error:
        raise CompileError(f"error: {error}") from None
    wanted, found = (functions.signature_of(each["main"]) for each in (original, module))
    if found and wanted and found != wanted:
        raise CompileError(f"error: It takes ({_spelt(found)}), but the workload passes ({_spelt(wanted)}).")
    return module


def _defined_by(text: str, knobs: Config) -> Any:
    parsed(text)
    try:
        found = script.last_defined(text, FILENAME, knobs)
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == FILENAME
        ]
        place = script.line_of(error, FILENAME) or (lines[-1] if lines else 1)
        raise CompileError(f"{FILENAME}:{place}: {script.complaint(error)}\n{error}") from None
    if found is None:
        raise CompileError(f"{FILENAME}:1: error: It defines no @T.prim_func, @I.ir_module or Schedule.")
    return found


def _spelt(signature: Any) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in signature)
