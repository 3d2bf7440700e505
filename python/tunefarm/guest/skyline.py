"""A Skyline entry file: three providers that give a model, its inputs and one training iteration."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from .code import Code, UsersMistake, mistake, run_file

_SIGNATURES = {
    "skyline_model_provider": "",
    "skyline_input_provider": "batch_size=32",
    "skyline_iteration_provider": "model",
}


def _provider(module: Any, name: str, last_line: str, *arguments: Any, **keywords: Any) -> Any:
    provider = getattr(module, name, None)
    wanted = f"def {name}({_SIGNATURES[name]}):"
    if not callable(provider):
        raise UsersMistake(f"{last_line}: The file defines no function {name}. Add: {wanted}")
    try:
        inspect.signature(provider).bind(*arguments, **keywords)
    except TypeError as error:
        raise mistake(provider, f"{name} has the wrong parameters ({error}). Write: {wanted}") from None
    return provider


class SkylineCode(Code):
    def __init__(self, order: dict[str, Any]) -> None:
        self._path = order["path"]
        module = run_file(order["text"], self._path)
        end = f"{self._path}:{len(order['text'].splitlines()) or 1}"
        self._make_model = _provider(module, "skyline_model_provider", end)
        self._make_inputs = _provider(module, "skyline_input_provider", end, batch_size=1)
        self._make_iteration = _provider(module, "skyline_iteration_provider", end, None)
        parameter = inspect.signature(self._make_inputs).parameters.get("batch_size")
        if parameter is None or type(parameter.default) is not int or parameter.default < 1:
            raise mistake(
                self._make_inputs, "batch_size needs a whole number as its default, such as batch_size=32."
            )
        for name in set(order["sizes"]).difference(["batch_size"]):
            raise UsersMistake(f"Unknown size {name!r}. A Skyline entry file has only batch_size.")
        self._torch = importlib.import_module("torch")
        self.name, self.size_defaults = order["name"], {"batch_size": parameter.default}
        self._batch_size = order["sizes"].get("batch_size", parameter.default)

    def set_up(self) -> None:
        self._torch.manual_seed(0)
        model = self._make_model()
        if not callable(model):
            raise mistake(self._make_model, f"It must return the model, not {type(model).__name__}.")
        inputs = self._make_inputs(batch_size=self._batch_size)
        if hasattr(inputs, "shape") or isinstance(inputs, (str, dict)) or not hasattr(inputs, "__iter__"):
            raise mistake(
                self._make_inputs,
                f"It must return a tuple of arguments, not {type(inputs).__name__}. For one, write (x,).",
            )
        self.arguments, self.function = tuple(inputs), self._make_iteration(model)
        if not callable(self.function):
            raise mistake(
                self._make_iteration,
                f"It must return a function that runs one iteration, not {type(self.function).__name__}.",
            )
        if inspect.isfunction(self.function):
            try:
                inspect.signature(self.function).bind(*self.arguments)
            except TypeError as error:
                raise mistake(
                    self.function,
                    f"The iteration cannot take the {len(self.arguments)} value(s) that "
                    f"skyline_input_provider returns ({error}).",
                ) from None

    def operators(self) -> list[dict[str, Any]]:
        from .operators import break_down

        return break_down(lambda: self.function(*self.arguments), self._path)
