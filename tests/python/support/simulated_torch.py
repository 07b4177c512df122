"""Makes torch believe in the simulated card.

A tensor on it is a CPU tensor whose storage the simulator has adopted, and which says that it is on cuda:0.
torch's own operators run on the CPU, once the card's kernels have. A test is skipped when it asks for more:
streams, or the allocator's counts.
"""

import ctypes
import warnings
import weakref
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from support import simulator
from support.arrays import POISON
from support.dlpack import CUDA, capsule_pointer
from support.simulated_graphs import Graph, capture

CARD = torch.device("cuda", 0)
ANSWERS = {
    Tensor.device.__get__: CARD,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.__dlpack_device__: (CUDA, 0),
}
EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty}
# These read no values, so kernels go on queueing behind each other.
BLIND = {
    "__get__",
    "__len__",
    "data_ptr",
    "detach",
    "dim",
    "is_neg",
    "_is_zerotensor",
    "numel",
    "resolve_neg",
}
AUTOGRAD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


def lacking(what):
    class Lacking:  # not a function, since libraries name some of these in annotations
        def __init__(self, *_, **__):
            pytest.skip(f"the simulated card has no {what}")

    return Lacking


def is_on_card(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_adopted")


def put_on_card(tensor):
    storage = tensor.untyped_storage()
    storage.is_adopted = True
    if storage.nbytes():
        simulator.adopt(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, simulator.give_up, storage.data_ptr()).atexit = False
    return tensor


def exported(tensor, *, stream=None, max_version=None, **options):
    capsule = tensor.__dlpack__(max_version=max_version, **options)
    name, offset = (b"dltensor_versioned", 40) if max_version else (b"dltensor", 8)  # of the device's type
    ctypes.c_int32.from_address(capsule_pointer(capsule, name) + offset).value = CUDA
    return capsule


def moved(tensor, *args, copy=False, **options):
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **options)
    if args and isinstance(args[0], Tensor) and is_on_card(args[0]):
        device = CARD
    to_card = is_on_card(tensor) if device is None else device.type == "cuda"
    copy |= to_card != is_on_card(tensor)
    with (to_card and Graph.capturing) or nullcontext():
        result = tensor.to(
            None if to_card else device, dtype, copy=copy, memory_format=layout or torch.preserve_format
        )
    return put_on_card(result) if to_card and result is not tensor else result


def backward_on_card():
    """The autograd engine runs outside the mode, and makes gradients that the mode has never seen."""
    apply = BackwardCFunction.apply

    def apply_on_card(context, *gradients):
        gradients = tree_map_only(Tensor, lambda gradient: moved(gradient, CARD), gradients)
        with OnCard():
            results = apply(context, *gradients)
        simulator.synchronize()
        return results

    return mock.patch.object(BackwardCFunction, "apply", apply_on_card)


def computed(function, args, options):
    """Its results are where its `device` says, or else where its inputs are."""
    inputs = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, Tensor)]
    device = options.get("device")
    on_card = any(map(is_on_card, inputs)) if device is None else torch.device(device).type == "cuda"
    if on_card and device is not None:
        options = options | {"device": "cpu"}

    def placed(result):
        if is_on_card(result) == on_card:
            return result
        if any(result.untyped_storage() is given.untyped_storage() for given in inputs):
            return result if device is None else moved(result, device)
        if function in EMPTY:
            result.untyped_storage().fill_(POISON)
        return put_on_card(result)

    is_backward = on_card and function in AUTOGRAD
    if is_backward and Graph.capturing:
        pytest.skip("the simulated card has no graphs of backward passes")
    with backward_on_card() if is_backward else (on_card and Graph.capturing) or nullcontext():
        results = function(*args, **options)
    return tree_map_only(Tensor, placed, results) if on_card else results


class OnCard(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = kwargs or {}
        if function in ANSWERS and is_on_card(args[0]):
            return ANSWERS[function]
        if function is Tensor.__dlpack__ and is_on_card(args[0]):
            return exported(*args, **options)
        if function.__name__ in BLIND and function != Tensor.grad.__get__:
            return function(*args, **options)
        if function not in EMPTY:
            simulator.synchronize()
        if function is Tensor.to:
            return moved(*args, **options)
        if function in (Tensor.cuda, Tensor.cpu):
            return moved(args[0], function.__name__)
        return computed(function, args, options)


def install(card):
    """Before Moiety first sees a tensor."""
    # The autograd engine asks CUDA's runtime for its devices, which the mock driver cannot serve.
    with warnings.catch_warnings(action="ignore"):
        torch._C._cuda_getDeviceCount()
    major, minor = divmod(card["architecture"], 10)
    properties = SimpleNamespace(
        name=card["name"],
        major=major,
        minor=minor,
        multi_processor_count=card["sms"],
        shared_memory_per_block_optin=card["shared_per_block"],
    )
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_current_stream_capturing=lambda: Graph.capturing is not None,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        current_stream=lambda device=None: SimpleNamespace(cuda_stream=0, synchronize=simulator.synchronize),
        synchronize=lambda device=None: simulator.synchronize(),
        get_device_properties=lambda device=None: properties,
        get_device_capability=lambda device=None: (major, minor),
        Stream=lacking("second stream"),
        CUDAGraph=Graph,
        graph=capture,
        make_graphed_callables=lacking("graphs of backward passes"),
        memory_allocated=lacking("caching allocator"),
        get_rng_state=lacking("generator, which torch.compile saves"),
        _sleep=lacking("clock"),
        _lazy_init=lacking("CUDA runtime"),
    )
    # Without these the binding reads tensors through `__dlpack__`, and takes its workspace from torch.empty.
    Tensor.__dlpack_c_exchange_api__ = torch._C._cuda_cudaCachingAllocator_raw_alloc = None
    OnCard().__enter__()
