"""An ONNX file under onnxruntime as its users run it: the rival for a library's time."""

from collections.abc import Callable

from tunefarm.checking.check import Array


def under_onnxruntime(path: str, threads: int = 1, *, exact: bool = False) -> Callable[..., list[Array]]:
    """With its default optimizations. `exact` keeps its 8-bit products from saturating on older CPUs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: list(session.run(None, dict(zip(names, arrays, strict=True))))
