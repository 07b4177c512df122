"""Small modules of transformers' experts interface, and their float64 references."""

import copy
from types import SimpleNamespace

import torch
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

E, H, I, TOP_K = 4, 64, 96, 2  # noqa: E741
FP32, BF16_LAYER, FP8_LAYER = 2e-5, 1e-2, 8e-2  # relative L2; BF16 gradients round up to five times


def experts(gate=None, act="silu", **layout):
    """A module of the interface whose own forward pass is a plain reference, slot by slot."""

    @use_experts_implementation(**layout)
    class Experts(torch.nn.Module):
        if gate is not None:
            _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn = E, 1.5, ACT2FN[act]
            self.gain = torch.nn.Parameter(torch.ones(()))
            self.up, rows = ("gate_up_proj", 2 * I) if layout.get("has_gate", True) else ("up_proj", I)
            for name, (n, k) in {self.up: (rows, H), "down_proj": (H, I)}.items():
                shape = (k, n) if layout.get("is_transposed") else (n, k)
                self.register_parameter(name, torch.nn.Parameter(torch.randn(E, *shape) / k**0.5))
                self.register_parameter(name + "_bias", torch.nn.Parameter(torch.randn(E, n)))

        def project(self, name, x, ids):
            w = getattr(self, name)[ids]
            y = (x[:, None] @ (w if self.is_transposed else w.mT))[:, 0]
            return y + getattr(self, name + "_bias")[ids] if self.has_bias else y

        def forward(self, x, ids, weights):
            token, slot = (ids < E).nonzero(as_tuple=True)
            z = self.project(self.up, x[token], ids[token, slot])
            y = self.project(
                "down_proj", self._apply_gate(z) if self.has_gate else self.act_fn(z), ids[token, slot]
            )
            if getattr(self, "has_post_expert_norm", False):
                y = self._apply_post_expert_norm(y, ids[token, slot])
            return torch.zeros_like(x).index_add(0, token, y * weights[token, slot, None])

    return Experts(SimpleNamespace(_experts_implementation="moiety"))


def inputs(tokens=24, hidden=H, device="cpu", dtype=torch.float32):
    """The id E is what expert parallelism gives to another rank's experts."""
    x, weights = (a.to(device, dtype) for a in (torch.randn(tokens, hidden), torch.rand(tokens, TOP_K)))
    return x, torch.randint(E + 1, (tokens, TOP_K)).to(device), weights


def results(module, x, ids, weights, call=None):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    module.zero_grad()
    out = (module if call is None else call)(x, ids, weights)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out))
    leaves = {"x": x, "weights": weights, **dict(module.named_parameters())}
    return {"out": out.detach()} | {name: a.grad for name, a in leaves.items() if a.grad is not None}


def reference(module, x, ids, weights):
    module = copy.deepcopy(module).cpu().double()
    module.config._experts_implementation = "eager"
    return results(module, x.cpu().double(), ids.cpu(), weights.cpu().double())


def assert_near(actual, expected, limit=FP32):
    if torch.is_tensor(actual):
        actual, expected = {"out": actual}, {"out": expected}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].cpu().double() - value.cpu()).norm() <= limit * value.cpu().norm(), name
