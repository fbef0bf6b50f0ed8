"""A digest of everything that determines a kernel's machine code, and of nothing else.

numba compiles the functions and freezes the constants that a kernel refers to. The digest follows
the same references, so an edit recompiles only the kernels that can reach the edited code.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# The lowerings of the vector type are registered with numba, so no kernel refers to them.
LOWERINGS_PATH = Path(__file__).with_name("simd.py")


@cache
def compute_kernel_digest(function: Callable[..., Any]) -> str:
    """Hash `function` and what it refers to. Call this after its module has been imported."""
    return hashlib.sha256("\0".join(_describe_value(function, set())).encode()).hexdigest()


def list_field_names(numba_type: Any) -> list:
    """Return the fields of the named tuples in a type or signature, which its name omits."""
    is_signature = isinstance(numba_type, tuple)
    members = numba_type if is_signature else getattr(numba_type, "types", ())
    return [getattr(numba_type, "fields", ()), *map(list_field_names, members)]


def _describe_value(value: Any, visited: set[FunctionType]) -> Iterator[str]:
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        fields = getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        yield f"{value.__module__}.{value.__qualname__} {fields}"
    elif isinstance(value, FunctionType):
        yield from _describe_function(value, visited)
    elif hasattr(value, "py_func"):  # A kernel.
        yield from _describe_value([value.py_func, value.targetoptions], visited)
    elif isinstance(getattr(value, "__wrapped__", None), FunctionType):  # An intrinsic.
        yield _hash_lowerings()
        yield from _describe_function(value.__wrapped__, visited)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames))
        yield from _describe_value(value.co_consts, visited)
    elif isinstance(value, dict):
        yield from _describe_value(list(value.items()), visited)
    elif isinstance(value, tuple | list | set | frozenset):
        yield f"{type(value).__name__} {len(value)}"
        for element in value if isinstance(value, tuple | list) else sorted(value, key=repr):
            yield from _describe_value(element, visited)
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    else:
        yield repr(value).partition(" at 0x")[0]  # An address differs between processes.


def _describe_function(function: FunctionType, visited: set[FunctionType]) -> Iterator[str]:
    yield f"{function.__module__}.{function.__qualname__}"
    if function in visited or not _is_in_package(function.__module__):
        return
    visited.add(function)
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    names = sorted(set(_list_loaded_names(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in values:  # The list grows by the attributes of the package's modules.
        if isinstance(value, ModuleType) and _is_in_package(value.__name__):
            values += [vars(value)[name] for name in names if name in vars(value)]
    yield from _describe_value([function.__code__, function.__defaults__, closure, values], visited)


def _list_loaded_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names of `code` and of the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_loaded_names(constant)


def _is_in_package(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == "daskhoals"


@cache
def _hash_lowerings() -> str:
    return hashlib.sha256(LOWERINGS_PATH.read_bytes()).hexdigest()
