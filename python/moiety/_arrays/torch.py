"""torch tensors. The binding reads the usual ones by itself, through `torch_table`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from moiety import _native
from moiety._arrays.library import Library, T, type_name


class _NoBackward(torch.autograd.Function):
    """Ties a finished result to the inputs, so that asking for their gradients fails loudly."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, operation: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.operation = operation
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"moiety.{ctx.operation} has no backward pass: use torch.no_grad(), or detach its inputs"
        )


def _tensors(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    groups = (argument if isinstance(argument, list | tuple) else (argument,) for argument in arguments)
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


class Torch(Library):
    torch_table: _native.TorchTable = _native.TorchTable(torch)
    has_strides = True

    def call(self, operation: _native.Operation, arguments: tuple[Any, ...], out: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(f"{operation.name}: torch.jit.trace cannot record this call; use a CUDA graph")
        if self.torch_table.records_grad(arguments):
            return self._call_with_grad(operation, arguments, out)
        result = operation.run(self, arguments)
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
        return result

    def _call_with_grad(self, operation: _native.Operation, arguments: tuple[Any, ...], out: Any) -> Any:
        name = operation.name
        if out is not None:
            if not isinstance(out, torch.Tensor):
                raise TypeError(
                    f"{name}: out must be a tensor when an input requires grad, got {type_name(out)}"
                )
            base = out if out._base is None else out._base
            if base.is_leaf and base.requires_grad:
                raise ValueError(f"{name}: out must not be a leaf that requires grad, or a view of one")
        result = operation.run(self, arguments)
        results = result if isinstance(result, tuple) else (result,)
        [values] = filter(torch.is_floating_point, results)  # the rest are indices
        _NoBackward.apply(values, name, *(tensor for tensor in _tensors(arguments) if tensor is not values))
        return result

    def stream(self, first: Any) -> int:
        return torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else 0

    def empty(self, first: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.empty(*shape, dtype=getattr(torch, dtype), device=first.device)

    def prototype(self, device: str) -> Any:
        return torch.empty(0, device=device)

    def current_gpu(self) -> int:
        return torch.cuda.current_device() if torch.cuda.is_available() else 0

    def with_memory(self, allocate: Callable[[], T]) -> T:
        try:
            return allocate()
        except MemoryError:
            torch.cuda.empty_cache()
            return allocate()

    def address(self, array: Any) -> Callable[[], int]:
        storage: torch.UntypedStorage = (
            array.untyped_storage()
        )  # `share_memory_` and `resize_` change it in place
        return storage.data_ptr

    def lend(self, label: str, array: Any, written: bool) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{label} requires grad, which only a torch result can record: detach it")
        if written:
            torch.autograd.graph.increment_version(array)

    def export(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{label} must be a tensor that holds its own values, got a {type_name(array)}")
        if array.layout != torch.strided or array.is_nested:
            raise TypeError(
                f"{label} must be a dense tensor, got {'a nested one' if array.is_nested else array.layout}"
            )
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(f"{label} must be on the CPU or a CUDA device, got {array.device}")
        if written and array.is_neg():
            raise ValueError(f"{label} must be writable, got a lazily negated view")
        with torch.cuda.device_of(array):  # torch exports only from the current device
            return super().export(label, array.detach().resolve_neg(), stream, written)


LIBRARY = Torch()
