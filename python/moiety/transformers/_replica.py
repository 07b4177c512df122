"""A copy of a gate that can be tried on made-up values, because it can reach nothing of the original.

The copy runs the gate's own code. But its functions are rebuilt over their own globals, each object is a
read-only stand-in, and its tensors allow only plain arithmetic. A gate that needs more is `Opaque`: it has
a hook, state, a tensor of its own, random numbers or a backward pass that does not follow from its values.
"""

import dis
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Path = tuple[str, ...]

_OPERATIONS = frozenset(
    """add radd sub rsub mul rmul div rdiv truediv rtruediv neg pow square sqrt reciprocal exp erf tanh
    sigmoid silu gelu relu glu hardtanh clamp clamp_min clamp_max clip getitem chunk split narrow unbind view
    reshape flatten unflatten contiguous clone float to type_as dtype ndim dim shape size""".split()  # noqa: SIM905
)
_FUNCTIONS = {
    id(getattr(space, name))
    for space in (torch, torch.nn.functional, math)
    for name in _OPERATIONS
    if callable(getattr(space, name, None)) and name != "dtype"
}
_BUILTINS = {function.__name__: function for function in (abs, float, getattr, hasattr, int, max, min)}
# The last begins an exception handler, which could hide a refusal.
_STATEMENTS = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "PUSH_EXC_INFO"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ABSENT = object()


class Opaque(Exception):
    """The gate does something that a fused activation would leave out."""


class _Method(NamedTuple):
    """One that is bound to the object that it was read from."""

    function: Any


def _attribute(holder: Any, name: str) -> Any:
    value = getattr(holder, name, _ABSENT)
    return _Method(value.__func__) if type(value) is MethodType and value.__self__ is holder else value


def _has_hooks(module: torch.nn.Module, _: str) -> bool:
    everywhere = torch.nn.modules.module._has_any_global_hook()
    return bool(everywhere or any(map(vars(module).get, _HOOKS)))


class Reads:
    """All that a copy read of the original. It is still a true copy while each would give the same again."""

    _BY_VALUE = (int, float, str, _Method, MethodType, BuiltinMethodType)

    def __init__(self) -> None:
        # The module is None among the holders. It owns this, and a cycle would keep its weights alive.
        self.log: list[tuple[Callable[[Any, str], Any], Any, str, Any]] = []
        self.numbers: list[tuple[Path | None, float]] = []
        """Each with the attributes that lead to it from the module, if any do."""

    def hold_for(self, module: torch.nn.Module) -> bool:
        for read, holder, name, then in self.log:
            now = read(module if holder is None else holder, name)
            if now is not then and not (type(now) is type(then) in self._BY_VALUE and now == then):
                return False
        return True


def _refuse(*_: object) -> NoReturn:
    raise Opaque


class _StandIn:
    """An object's attributes can be read through it, and a module with no hook can be called."""

    def __init__(self, replica: "Replica", original: Any, path: Path | None) -> None:
        object.__setattr__(self, "parts", (replica, original, path))

    def __getattribute__(self, name: str) -> Any:
        replica, original, path = object.__getattribute__(self, "parts")
        return replica.attribute(original, path, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        replica, original, _ = object.__getattribute__(self, "parts")
        if type(original).__call__ is not torch.nn.Module.__call__ or replica.read(_has_hooks, original, ""):
            raise Opaque
        return self.forward(*arguments, **keywords)

    __bool__ = __eq__ = _refuse


class _Rows(int):
    """The number of rows, on which a gate may not branch."""

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Replica(TorchFunctionMode):
    """The module's attribute `name`, as a function. It raises an error if the gate is opaque."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.reads = Reads()
        self._module, self._name = module, name
        self._values: dict[tuple[int, str], Any] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # one for each object, so that `is` gives the same

    def __call__(self, values: Tensor) -> Tensor:
        with self:
            result: Tensor = self.attribute(self._module, (), self._name)(values)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name not in _OPERATIONS:
            raise Opaque
        if name in ("shape", "size"):
            shape, axes = (_Rows(len(args[0])), *args[0].shape[1:]), (*args[1:], *(kwargs or {}).values())
            return shape[axes[0]] if axes else shape
        return func(*args, **(kwargs or {}))

    def close(self) -> None:
        """Lets go of the module, which the stand-ins' cycles would keep alive."""
        vars(self).clear()

    def read(self, read: Callable[[Any, str], Any], holder: Any, name: str) -> Any:
        if (key := (id(holder), name)) not in self._values:
            if torch.is_tensor(value := read(holder, name)):
                raise Opaque
            self._values[key] = value
            self.reads.log.append((read, None if holder is self._module else holder, name, value))
        return self._values[key]

    def attribute(self, holder: Any, path: Path | None, name: str) -> Any:
        value = self.read(_attribute, holder, name)
        if value is _ABSENT:
            raise AttributeError(name)
        if isinstance(value, _Method):
            return partial(self._copy(value.function), self._copy(holder, path))
        if holder is math and isinstance(value, float):
            return value
        return self._copy(value, None if path is None else (*path, name))

    def _copy(self, value: Any, path: Path | None = None) -> Any:
        if isinstance(value, float) or (path is not None and isinstance(value, int)):
            if (path, value) not in self.reads.numbers:
                self.reads.numbers.append((path, value))
            return value
        if value is None or isinstance(value, int | str) or value is torch.float32 or id(value) in _FUNCTIONS:
            return value
        if isinstance(value, torch.dtype):  # it would round to that dtype, or treat it specially
            raise Opaque
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._copy_object(value, path)
        return self._copies[id(value)][1]

    def _copy_object(self, value: Any, path: Path | None) -> Any:
        if type(value) is tuple:
            return tuple(map(self._copy, value))
        if type(value) is partial:
            return partial(self._copy(value.func), *self._copy(value.args), **self._copy_all(value.keywords))
        if type(value) is MethodType:
            return partial(self._copy(value.__func__), self._copy(value.__self__))
        return self._copy_function(value) if type(value) is FunctionType else _StandIn(self, value, path)

    def _copy_all(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._copy(self.read(dict.get, values, name)) for name in values}

    def _copy_function(self, function: FunctionType) -> FunctionType:
        code, names = function.__code__, {"__builtins__": _BUILTINS}
        for step in _instructions(code):
            is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if is_nonlocal or step.opname in _STATEMENTS:
                raise Opaque
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                names[step.argval] = self._copy(self.read(dict.get, function.__globals__, step.argval))
        cells = [CellType(self.attribute(cell, None, "cell_contents")) for cell in function.__closure__ or ()]
        copy = FunctionType(code, names, None, self._copy(function.__defaults__), tuple(cells))
        copy.__kwdefaults__ = self._copy_all(function.__kwdefaults__ or {})
        return copy
