"""The workers in which a stock script's hooks run."""

import tempfile
from collections.abc import Callable

from tunefarm.pool import PopenPoolExecutor
from tunefarm.support.errors import InputError
from tunefarm.tvm_api import stock_hooks
from tunefarm.tvm_api.stock_hooks import Hook

Initializer = Callable[[], object] | None
_GROWN_BYTES = 4 << 30  # TVM's compiler leaks.


def hook_pool(
    workers: int, timeout: float | None, initializer: Initializer, *hooks: Hook
) -> PopenPoolExecutor:
    """Raises ValueError for a hook whose name its workers do not know. Without one, it starts no process."""
    if not (initializer is None or callable(initializer)):
        raise TypeError(f"initializer must be callable, not {initializer!r}.")
    pool = PopenPoolExecutor(
        workers,
        timeout,
        stock_hooks.set_up,
        (tempfile.gettempdir(), initializer),
        preload=[stock_hooks.__name__],
        recycle_above_bytes=_GROWN_BYTES,
    )
    names = [each for each in hooks if isinstance(each, str)]
    try:
        if (names or initializer) and (
            unknown := pool.submit_task(stock_hooks.unregistered, [names], timeout=None).result()
        ):
            raise InputError(
                f"Function {unknown[0]!r} is not registered on the worker process. "
                "Register it in the initializer, or pass the function itself."
            )
    except BaseException:
        pool.kill()
        raise
    return pool
