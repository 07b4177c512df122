"""Ranks whose settings differ would misread each other's rows, or hang. So they first exchange a header."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moiety._torch.operator import operator
from moiety.distributed._collectives import start_all_to_all, wait
from moiety.distributed._ordering import mark_as_collective, tell_inductor

Settings = Mapping[str, int]
"""By the words that an error uses for each."""

MAX_CHUNKS = 16
# A header has room for the settings and then for each chunk's count. Its own length needs no agreement.
_MAX_SETTINGS = 16
_HEADER = _MAX_SETTINGS + MAX_CHUNKS


def _exchange(headers: Tensor, group: str) -> Tensor:
    one_each = [1] * len(headers)
    return wait(start_all_to_all(headers, one_each, one_each, group))


def agree_on_host(
    operation: str, settings: Settings, counts: Tensor, group: str
) -> tuple[list[list[int]], list[list[int]]]:
    """Waits for the device. Every rank raises if any differs.

    `counts` [chunks,ranks] travel with the settings. It returns them, and those that arrived, as lists.
    """
    chunks, ranks = counts.shape
    own = torch.tensor(list(settings.values()), device="cpu").to(counts.device, non_blocking=True)
    headers = counts.new_zeros(ranks, _HEADER)
    headers[:, : len(own)] = own
    headers[:, _MAX_SETTINGS : _MAX_SETTINGS + chunks] = counts.T
    found = torch.cat([counts, _exchange(headers, group).T]).tolist()
    sent, arrived = found[:chunks], found[chunks:]
    for name, values in zip(settings, arrived, strict=False):
        if len(set(values)) > 1:
            raise ValueError(f"{operation}: the ranks differ in {name}: {values}; expected one value on all")
    return sent, arrived[_MAX_SETTINGS : _MAX_SETTINGS + chunks]


@operator("(Tensor indices, SymInt[] settings, str complaint, str group, int ranks) -> Tensor")
def assert_agreement(indices: Tensor, settings: list[int], complaint: str, group: str, ranks: int) -> Tensor:
    """A CUDA graph cannot copy a list from the host, so the settings travel as their hash."""
    headers = indices.new_full((ranks, _HEADER), hash(tuple(settings)), dtype=torch.int64)
    torch._assert_async((_exchange(headers, group) == headers).all(), complaint)
    return indices.clone(memory_format=torch.contiguous_format)


@assert_agreement.register_fake
def _(indices: Tensor, settings: list[int], complaint: str, group: str, ranks: int) -> Tensor:
    return indices.new_empty(indices.shape)


mark_as_collective("assert_agreement")


def agree_on_device(indices: Tensor, settings: Settings, complaint: str, group: str, ranks: int) -> Tensor:
    """Asserts it on the device. It returns a copy of `indices`, so a compiler keeps it before their uses."""
    if torch.compiler.is_compiling():  # every call that compiles starts here
        tell_inductor()
    with torch.no_grad():  # the operator's fast way
        copy: Tensor = assert_agreement(indices, list(settings.values()), complaint, group, ranks)
    return copy
