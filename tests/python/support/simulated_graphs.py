"""CUDA graphs on the simulated card. The card keeps the launches, and this keeps torch's operators.

A graph holds on to every tensor that is made while it is captured, as its own pool of memory would.
"""

from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import simulator


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def compute_into(results, operator, args, options):
    simulator.synchronize()
    for result, values in zip(tensors_in(results), tensors_in(operator(*args, **options)), strict=True):
        if values is not result:
            result.copy_(values)


class Graph(TorchDispatchMode):
    """As a mode, it records the operators on the card. Those that write in place then do not run."""

    capturing = None

    def __init__(self):
        super().__init__()
        self.steps, self.kept = [], []

    def record_launches(self):
        self.steps.append(partial(simulator.replay, simulator.take_captured()))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        options = kwargs or {}
        if operator.is_view:
            return operator(*args, **options)
        results = (
            args[0] if operator._schema.is_mutable and "out" not in options else operator(*args, **options)
        )
        if not tensors_in(results):
            raise RuntimeError(f"{operator} is not permitted when the stream is capturing")
        if "empty" in operator.__name__:
            self.kept.append(results)
        else:
            self.record_launches()
            self.steps.append(partial(compute_into, results, operator, args, options))
        return results

    def replay(self):
        for step in self.steps:
            step()


@contextmanager
def capture(graph):
    simulator.synchronize()
    Graph.capturing = graph
    simulator.set_capturing(True)
    try:
        yield
    finally:
        graph.record_launches()
        simulator.set_capturing(False)
        Graph.capturing = None
