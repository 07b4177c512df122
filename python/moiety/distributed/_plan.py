"""Which tokens go to which rank, and the exchanges that follow from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from moiety._operations import combine
from moiety._shard import slice_experts

Group = dist.ProcessGroup | None


@dataclass(frozen=True, eq=False)
class Plan:
    """One batch's traffic, as this rank sees it. Rows travel in order of rank, then of token.

    Attributes:
        sent: How many of this rank's tokens go to each rank, itself included.
        received: How many come from each.
        tokens: [sum(sent)]: the token in each row that is sent.
        rows: [T,k]: each token's rows among those, by rising rank. Spare places point past the last row.
    """

    group: Group
    sent: list[int]
    received: list[int]
    tokens: Tensor
    rows: Tensor

    def scatter(self, values: Tensor) -> Tensor:
        """From a row for each of this rank's tokens to one for each token that it receives."""
        return self._exchange(values.index_select(0, self.tokens), self.sent, self.received)

    def gather(self, values: Tensor) -> Tensor:
        """The transpose of `scatter`. A token's rows are summed in float32, by rising rank."""
        returned = self._exchange(values.contiguous(), self.received, self.sent)
        return combine(returned, self.rows, torch.ones_like(self.rows, dtype=torch.float32))

    def require_agreement(self, operation: str, agreed: Mapping[str, int]) -> None:
        """Ranks that differ would misread each other's rows, or hang. A GPU asserts it, so as not to wait."""
        device, one_each = self.rows.device, [1] * len(self.sent)
        own = torch.tensor([list(agreed.values())], device="cpu").to(device, non_blocking=True)
        found = self._exchange(own.repeat(len(one_each), 1), one_each, one_each)
        if found.is_cuda:
            torch._assert_async(
                (found == own).all(), f"{operation}: the ranks differ in {' or '.join(agreed)}"
            )
        else:
            _require_agreement(operation, agreed, found.T.tolist())

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, group=self.group)
        return arrived


def _require_agreement(operation: str, names: Iterable[str], settings: list[list[int]]) -> None:
    for name, values in zip(names, settings, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"{operation}: the ranks differ in {name}: {values}; expected one value on all")


def _destinations(ids: Tensor, ends: Tensor) -> Tensor:
    """[T,k]: each token's ranks, rising, once each. The other places hold the number of ranks."""
    ranks = len(ends)
    ids = ids.long().contiguous()
    owners = torch.bucketize(ids, ends, right=True).masked_fill_(ids < 0, ranks).sort(1).values
    owners[:, 1:].masked_fill_(owners[:, 1:] == owners[:, :-1], ranks)
    return owners


def make_plan(ids: Tensor, num_experts: int, group: Group, agreed: Mapping[str, int]) -> Plan:
    """Exchanges the counts, and waits for them.

    `agreed` travels with them. Where ranks differ in it a later exchange would hang, so all of them raise.
    """
    ranks = dist.get_world_size(group)
    ends = [slice_experts(num_experts, (rank, ranks)).stop for rank in range(ranks)]
    constants = torch.tensor([*ends, *agreed.values()], device="cpu").to(ids.device, non_blocking=True)
    destinations, slots = _destinations(ids, constants[:ranks]).flatten().sort(stable=True)
    counts = torch.searchsorted(destinations, torch.arange(ranks + 1, device=ids.device)).diff()
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))

    outgoing = torch.cat([counts[:, None], constants[ranks:].expand(ranks, -1)], 1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received, *settings = torch.cat([counts[None], incoming.T]).tolist()
    _require_agreement("dispatch", agreed, settings)
    return Plan(group, sent, received, slots[: sum(sent)] // ids.shape[1], rows.view(ids.shape))
