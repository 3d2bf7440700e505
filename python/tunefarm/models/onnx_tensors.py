"""An ONNX file's tensors as constants. External data is mapped, and never read whole."""

import math
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tunefarm.checking.check import Array
from tunefarm.ir.graph import Node, Unsupported, constant
from tunefarm.models.onnx_operators.table import TYPES
from tunefarm.support.errors import InputError


class Tensors:
    def __init__(self, model_path: str) -> None:
        self._path = Path(model_path)
        self._mappings: dict[str, mmap.mmap] = {}

    def node(self, tensor: Any) -> Node:
        """A type of under 8 bits becomes a byte, and an 8-bit float a float32. `source_type` says so."""
        array = self.array(tensor)
        if (kind := array.dtype.name) in TYPES:
            return constant(array)
        if not kind.startswith(("int", "uint", "float")):
            raise Unsupported(f"it reads {tensor.name!r}, which holds no real numbers")
        wide = array.astype("float32" if "float" in kind else f"{kind[:-1]}8")
        return Node("constant", (), wide.shape, wide.dtype.name, {"source_type": kind}, data=wide)

    def array(self, tensor: Any) -> Array:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return np.asarray(numpy_helper.to_array(tensor))
        entries = {each.key: each.value for each in tensor.external_data}
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
        start, data = int(entries.get("offset", 0)), self._mapped(entries.get("location", ""))
        length = (
            count * dtype.itemsize if dtype.name in TYPES else int(entries.get("length", len(data) - start))
        )
        if not 0 <= start <= len(data) - length:
            raise InputError(
                f"{entries['location']} ends before the tensor {tensor.name!r} does. Copy it again."
            )
        if dtype.name in TYPES:
            return np.asarray(data[start : start + length].view(dtype).reshape(tensor.dims))
        packed = data[start : start + length].tobytes()
        return self.array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=packed))

    def file_of(self, location: str) -> Path:
        """As in onnxruntime, a link may lead to where the model's own link does, but no further."""
        path = (self._path.parent / location).resolve()
        if not any(map(path.is_relative_to, (self._path.parent.resolve(), self._path.resolve().parent))):
            raise InputError(
                f"{self._path} names weights outside its folder, in {location}. Put them beside it."
            )
        if not os.path.isfile(path):
            raise InputError(
                f"{self._path} keeps its weights in {location}, which is missing. Put it beside it."
            )
        return path

    def release(self) -> None:
        """Gives back the pages that have been read. The file is read again when they are needed."""
        for each in self._mappings.values():
            each.madvise(mmap.MADV_DONTNEED)

    def _mapped(self, location: str) -> Array:
        if location not in self._mappings:
            with open(self.file_of(location), "rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    return np.zeros(0, "uint8")
                self._mappings[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mappings[location], "uint8")
