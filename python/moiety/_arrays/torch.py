"""torch tensors. The binding reads the usual ones by itself, through `torch_table`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from moiety import _native
from moiety._arrays import hooks
from moiety._arrays.library import Library, type_name
from moiety._arrays.torch_autocast import autocast


def has_dispatch_mode() -> bool:
    """Whether a mode, such as that of fake tensors or of torch.export, waits to see operators."""
    return torch._C._len_torch_dispatch_stack() > 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.Python
    )


def refuse_tangents(name: str, values: Any) -> None:
    """Forward-mode autograd would take a result with no tangent for a constant."""
    if forward_ad._current_level < 0:
        return
    if isinstance(values, list | tuple):
        for value in values:
            refuse_tangents(name, value)
    elif isinstance(values, torch.Tensor) and forward_ad.unpack_dual(values).tangent is not None:
        raise NotImplementedError(f"moiety.{name} has no forward-mode derivative: use the backward pass")


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_left_behind(view: Any, storage: int) -> bool:
    """Whether it is still in `storage`, and the tensor that it was taken from is not."""
    return _storage_of(view) == storage != _storage_of(view._base)


class Torch(Library):
    torch_table: _native.TorchTable = _native.TorchTable(torch)
    has_strides = True

    def call(self, operation: _native.Operation, arguments: tuple[Any, ...], out: Any) -> Any:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise RuntimeError(f"{operation.name}: torch.jit.trace cannot record this call; use a CUDA graph")
        refuse_tangents(operation.name, arguments)
        arguments = autocast(operation.name, arguments)
        grad, has_mode = self.torch_table.records_grad(arguments), has_dispatch_mode()
        if grad or has_mode:
            return hooks.recorded(self, operation, arguments, out, grad=grad, has_mode=has_mode)
        return self.run(operation, arguments, out)

    def run(self, operation: _native.Operation, arguments: tuple[Any, ...], out: Any) -> Any:
        """Unseen by torch, which only hears that `out` has changed."""
        result = operation.run(self, arguments)
        for written in out if isinstance(out, list | tuple) else (out,):
            if isinstance(written, torch.Tensor):
                torch.autograd.graph.increment_version(written)
        return result

    def stream(self, first: Any) -> int:
        return torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else 0

    def empty(self, first: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.empty(*shape, dtype=getattr(torch, dtype), device=first.device)

    def prototype(self, device: str) -> Any:
        return torch.empty(0, device=device)

    def current_gpu(self) -> int:
        return torch.cuda.current_device() if torch.cuda.is_available() else 0

    def keep(self, label: str, array: Any) -> _native.View:
        view = super().keep(label, array)
        if array.numel() > 0 and array.untyped_storage().nbytes() == 0:
            raise ValueError(f"{label} must have memory, got a tensor whose storage has been freed")
        return view

    def probe(self, arrays: tuple[Any, ...]) -> Callable[[], object]:
        fingerprint = self.torch_table.fingerprint
        views = [(array, _storage_of(array)) for array in arrays if array._base is not None]
        if not views:
            return partial(fingerprint, arrays)
        bases = tuple({id(view._base): view._base for view, _ in views}.values())
        seen = fingerprint(bases)

        def with_bases() -> int:
            if fingerprint(bases) != seen and any(_is_left_behind(*view) for view in views):
                raise ValueError(
                    "MoE: it holds a view of a tensor that has since been given other memory, as by "
                    "module.to(): build or shard the layer again"
                )
            return fingerprint(arrays)

        return with_bases

    def for_another_process(self, array: Any) -> Any:
        return array if array.is_shared() else array.detach().clone().requires_grad_(array.requires_grad)

    def lend(self, label: str, array: Any, written: bool) -> None:
        refuse_tangents(label.partition(":")[0], array)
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
        if array._is_zerotensor() and not written:  # it has no memory
            array = torch.zeros(array.shape, dtype=array.dtype, device=array.device)
        with torch.cuda.device_of(array):  # torch exports only from the current device
            return super().export(label, array.detach().resolve_neg(), stream, written)


LIBRARY = Torch()
