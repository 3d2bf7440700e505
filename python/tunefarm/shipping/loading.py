"""A shipped library in this process, called on NumPy arrays through its entry point."""

import contextlib
import ctypes
import io
import itertools
import math
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tunefarm.checking.check import Array, numpy_dtype
from tunefarm.checking.layout import laid_out, strides_of
from tunefarm.shipping.files import damage, weights_in
from tunefarm.shipping.interface import ALIGNMENT, Interface, Parameter
from tunefarm.support.errors import InputError, TunefarmError

_NO_MEMORY, _LAST_OWN_FAULT = 2, 4  # Codes of tables.h. The later ones are the caller's mistakes.
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_loads = itertools.count()


@contextlib.contextmanager
def floating_point_kept() -> Iterator[None]:
    """A library that was linked with -ffast-math turns subnormal numbers off as it loads."""
    libm, state = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    libm.fegetenv(state)
    try:
        yield
    finally:
        libm.fesetenv(state)


def open_library(path: Path) -> tuple[ctypes.CDLL, int]:
    """A copy of the library, and its descriptor. The file may change or go once this returns."""
    try:
        with open(path, "rb") as file:
            if trouble := damage(file.fileno()):
                raise InputError(f"{path} is damaged: {trouble}. Copy it again, or export it again.")
            address, start, end = weights_in(file.fileno())
            with open(descriptor := os.memfd_create("tunefarm-library"), "wb", closefd=False) as memory:
                memory.write(file.read(start))
                memory.seek(file.seek(end))
                shutil.copyfileobj(file, memory)
            library, descriptor = _opened(path, descriptor)
            if end > start:
                file.seek(start)
                base = ctypes.c_size_t.from_address(library._handle).value  # A handle is a link_map.
                _read_weights(file, base + address, end - start)
            return library, descriptor
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _read_weights(file: io.BufferedReader, address: int, count: int) -> None:
    """Into huge pages, over the hole in the library's copy. From small ones they stream a third slower."""
    place = ctypes.c_void_p(address), ctypes.c_size_t(count)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if _libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) != address:
        raise MemoryError("There is not enough memory for the model's weights.")
    _libc.madvise(*place, mmap.MADV_HUGEPAGE)
    if file.readinto((ctypes.c_char * count).from_address(address)) != count:
        raise InputError(f"{file.name} changed while it was being read. Load it again.")
    _libc.mprotect(*place, mmap.PROT_READ)


def _opened(path: Path, descriptor: int) -> tuple[ctypes.CDLL, int]:
    # The loader knows a library by its path, so each load spells the same folder in another way.
    spelling = "".join("./" if digit == "1" else "/" for digit in f"{next(_loads):b}")
    try:
        with floating_point_kept():
            return ctypes.CDLL(f"/proc/self/fd/{spelling}{descriptor}"), descriptor
    except OSError as error:
        os.close(descriptor)
        reason = str(error).partition(": ")[2]
        raise InputError(
            f"{path} cannot be loaded on this machine ({reason}). Export it for this one."
        ) from None


def unload(handle: int, descriptor: int) -> None:
    _libc.dlclose(ctypes.c_void_p(handle))
    os.close(descriptor)


class Library:
    """Takes over what `open_library` gave, and unloads it when dropped. Calls release the GIL."""

    def __init__(self, library: ctypes.CDLL, descriptor: int) -> None:
        weakref.finalize(self, unload, library._handle, descriptor).atexit = False
        self.library, self._enter, self._error = library, library.tunefarm_enter, library.tunefarm_error
        self._error.restype = ctypes.c_char_p
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, "tunefarm_interface")))
        self.interface = msgspec.json.decode(text, type=Interface)
        self.dtypes = [numpy_dtype(each.dtype) for each in self.interface.parameters]
        self._pointers = ctypes.c_void_p * (len(self.dtypes) + 1)
        self._shapes = lru_cache(256)(_shape_finder(self.interface, library.tunefarm_find_sizes))
        self.raise_for(library.tunefarm_cpu_error())

    def raise_for(self, code: int, remark: str = "") -> None:
        if code:
            kind = (
                MemoryError
                if code == _NO_MEMORY
                else TunefarmError
                if code <= _LAST_OWN_FAULT
                else InputError
            )
            raise kind(self._error(code).decode() + remark)

    def accepted(self, values: Sequence[Any]) -> tuple[list[Array], Any, list[tuple[int, ...]]]:
        """The leading arguments as arrays in the layouts that were checked, the sizes, and all the shapes."""
        arrays = [self._accepted(index, value) for index, value in enumerate(values)]
        given = tuple(
            array.shape if each.shape is not None else (0 if array.dtype.kind == "f" else int(array),)
            for array, each in zip(arrays, self.interface.parameters, strict=False)
        )
        code, sizes, shapes = self._shapes(given)
        if code:
            self.raise_for(
                code, f" The arguments have the shapes {', '.join(str(list(each.shape)) for each in arrays)}."
            )
        for index, each in enumerate(self.interface.parameters[: len(arrays)]):
            if each.shape is not None and given[index] != shapes[index]:
                here = f", which is {list(shapes[index])} here" * (shapes[index] != each.shape)
                raise self._mistaken(index, arrays[index], here)
            if each.same_as is not None and _is_same_view(values[index], values[each.same_as]):
                arrays[index] = arrays[each.same_as]
        return arrays, sizes, shapes

    def call(self, sizes: Any, arrays: Sequence[Array]) -> None:
        self.raise_for(self._enter(sizes, self._pointers(*map(_address, arrays))))

    def packed(self, constants: Sequence[Any]) -> list[Array]:
        arrays = []
        for (index, given), value in zip(self.interface.constants.items(), constants, strict=True):
            arrays.append(self._accepted(index, value, given))
            if arrays[-1].shape != given.shape:
                raise self._mistaken(index, value, wanted=given)
            arrays.append(
                aligned(tuple(map(int, self.interface.parameters[index].extents)), self.dtypes[index])
            )
        self.raise_for(self.library.tunefarm_pack((ctypes.c_void_p * len(arrays))(*map(_address, arrays))))
        return arrays[1::2]

    def write_back(self, values: Sequence[Any], arrays: Sequence[Array]) -> None:
        """For outputs that went through a copy."""
        for wanted, given, used in zip(self.interface.parameters, values, arrays, strict=True):
            if wanted.written and used is not given and used.size:
                view = given if isinstance(given, np.ndarray) else np.from_dlpack(given)
                if not np.may_share_memory(view, used):
                    view[...] = used

    def _accepted(self, index: int, value: Any, other: Parameter | None = None) -> Array:
        wanted = other or self.interface.parameters[index]
        dtype = numpy_dtype(other.dtype) if other else self.dtypes[index]
        if wanted.shape is None:
            number = value.item() if isinstance(value, np.generic) else value
            if isinstance(number, int | float if dtype.kind == "f" else int):
                with contextlib.suppress(OverflowError):
                    return np.array(number, dtype)
            raise InputError(f"Argument {index} must be a number of type {wanted.dtype}, not {value!r}.")
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            with contextlib.suppress(BufferError, RuntimeError, TypeError):
                value = np.from_dlpack(value)
        if not isinstance(value, np.ndarray) or value.dtype != dtype or value.ndim != len(wanted.shape):
            raise self._mistaken(index, value, wanted=wanted)
        if wanted.written and not value.flags.writeable:
            raise InputError(f"The kernel may write to argument {index}, which is read-only. Pass a copy.")
        if wanted.strides and value.shape != wanted.shape:
            raise self._mistaken(index, value)
        return (
            value
            if strides_of(value) == wanted.strides and value.flags.aligned
            else laid_out(value, wanted.strides)
        )

    def _mistaken(
        self, index: int, value: Any, remark: str = "", wanted: Parameter | None = None
    ) -> InputError:
        given = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
        wanted = wanted or self.interface.parameters[index]
        return InputError(f"{self.interface.label(index)} must be an array, {wanted}{remark}, not {given}.")


def _shape_finder(
    interface: Interface, find_sizes: Any
) -> Callable[..., tuple[int, Any, list[tuple[int, ...]]]]:
    extents_type = ctypes.c_int64 * (len(interface.extents) + 1)

    def find(given: tuple[tuple[int, ...], ...]) -> tuple[int, Any, list[tuple[int, ...]]]:
        sizes, extents = (ctypes.c_int64 * (len(interface.sizes) + 1))(), extents_type()
        code, found = find_sizes(extents_type(*itertools.chain(*given)), sizes, extents), iter(extents)
        return (
            code,
            sizes,
            [tuple(itertools.islice(found, len(each.extents))) for each in interface.parameters],
        )

    return find


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array that the entry point need not copy."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, "uint8")
    return np.ndarray(shape, dtype, memory, -_address(memory) % ALIGNMENT)


def _address(array: Array) -> int:
    try:  # Several times as quick as asking NumPy, but only for what is dense, writable and of a common type.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def _is_same_view(one: Any, other: Any) -> bool:
    return one is other or getattr(one, "__array_interface__", 0) == getattr(other, "__array_interface__", 1)


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """A constant in the form that one loaded kernel reads. Another's may be as large, and yet differ."""

    owner: Library
    position: int
    array: Array


class LoadedKernel:
    """Takes all the kernel's arguments.

    With `elsewhere`, the library only checks them, and that is called.
    """

    def __init__(self, path: Path, elsewhere: Callable[[Sequence[Array]], None] | None = None) -> None:
        self._library, self._elsewhere = Library(*open_library(path)), elsewhere
        self._parameters = self._library.interface.parameters
        self._constants = list(self._library.interface.constants)

    def pack(self, *constants: Any) -> Packed | list[Packed]:
        """What to pass in the place of its constants, so that they are not packed in every call."""
        if len(constants) != len(self._constants) or not constants:
            raise InputError(
                f"pack() takes the arguments that constants= named, which are {self._constants}."
            )
        packed = self._pack(constants)
        return packed if len(packed) > 1 else packed[0]

    def _pack(self, constants: Sequence[Any]) -> list[Packed]:
        return [
            Packed(self._library, *each)
            for each in zip(self._constants, self._library.packed(constants), strict=True)
        ]

    def __repr__(self) -> str:
        return f"<kernel({', '.join(str(each.packed_from or each) for each in self._parameters)})>"

    def __call__(self, *values: Any) -> None:
        if len(values) != len(self._parameters):
            raise InputError(
                f"{self!r} takes {len(self._parameters)} arguments, outputs too, not {len(values)}."
            )
        if self._constants and not any(isinstance(values[at], Packed) for at in self._constants):
            packed = dict(
                zip(self._constants, self._pack([values[at] for at in self._constants]), strict=True)
            )
            values = tuple(packed.get(at, value) for at, value in enumerate(values))
        for at in self._constants:
            if not (
                isinstance(given := values[at], Packed)
                and given.owner is self._library
                and given.position == at
            ):
                raise InputError(f"Argument {at} must be what this kernel's own pack() gave for it.")
            values = (*values[:at], given.array, *values[at + 1 :])
        arrays, sizes, _ = self._library.accepted(values)
        self._library.call(sizes, arrays)
        if self._elsewhere:
            self._elsewhere(arrays)
        self._library.write_back(values, arrays)
