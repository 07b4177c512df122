"""An id, or an entry of an expert map, may hold any value. Outside the experts, each acts as -1 does.

Operands lie amid poison and workspaces are guarded; under compute-sanitizer, memcheck also sees the bounds of
the results that a call allocates.
"""

import pytest
import torch
from support import oracle
from support.arrays import name_of, place
from support.backends import every_device
from support.calls import random_ids, random_layer, random_moe
from support.compare import assert_exact
from support.formats import same_bits
from support.gradients import backward, poisoned_results, random_like, with_biases
from support.layers import FEW, MANY, guarded, make, tokens_for

import moiety

pytestmark = pytest.mark.sanitizer

EXPERTS = 6
each_index_dtype = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=name_of)
each_mapping = pytest.mark.parametrize("mapping", [None, "first_expert", "expert_map"])
each_format = pytest.mark.parametrize("format", [None, "int4", "fp8_block"])


def far_values(dtype):
    """Some would be an expert's id if they were cut to 8, 16 or 32 bits."""
    limits = torch.iinfo(dtype)
    values = [limits.min, limits.max, 2**32 + 1, 1 - 2**32, 2**16 + 1, -2, 257, 2**31, 4096, limits.min + 1]
    return torch.tensor([value for value in values if limits.min <= value <= limits.max], dtype=dtype)


def routings(device, tokens, dtype, mapping=None):
    """Twice the same: first with far values in two slots of three, and then with -1 there."""
    far = far_values(dtype)
    ids = random_ids(tokens, 3, EXPERTS).to(dtype)
    wild, tame = {"ids": ids.clone()}, {"ids": ids.clone()}
    wild["ids"][:, 1:], tame["ids"][:, 1:] = far[torch.arange(2 * tokens).view(-1, 2) % len(far)], -1
    if mapping == "first_expert":
        wild["ids"][:, 0] += 7
        wild["first_expert"] = 7
    elif mapping == "expert_map":
        wild["expert_map"] = torch.cat([torch.arange(EXPERTS, dtype=dtype), far]).to(device)
        wild["ids"][:, 1] = EXPERTS + torch.arange(tokens) % len(far)
    return [each | {"ids": place(each["ids"], dtype, device)} for each in (wild, tame)]


def layer(device, tokens, format):
    call = with_biases(random_layer(device, random_ids(tokens, 3, EXPERTS), hidden=144, width=144))
    return call | {name: moiety.quantize(call[name], format) for name in ("w1", "w2") if format}


@pytest.mark.parametrize("tokens", [FEW, MANY])
@each_mapping
@each_format
@every_device
def test_the_layer(backend, format, mapping, tokens):
    call = layer(backend.device, tokens, format)
    for dtype in (torch.int32, torch.int64):
        wild, tame = (backend.fused_moe(**call | r) for r in routings(backend.device, tokens, dtype, mapping))
        assert_exact(wild.cpu(), tame.cpu())


@each_mapping
@each_format
@every_device
def test_the_backward_pass(backend, format, mapping):
    call = layer(backend.device, 20, format)
    dout = random_like(call["x"])
    for dtype in (torch.int32, torch.int64):
        wild, tame = (backward(backend, call | r, dout) for r in routings(backend.device, 20, dtype, mapping))
        for actual, expected in zip(wild, tame, strict=True):
            assert actual is expected is None or torch.equal(actual.cpu(), expected.cpu())


@pytest.mark.parametrize("tokens", [FEW, MANY])
@every_device
def test_a_layer_object(backend, tokens):
    settings = random_moe(backend.device)
    x, weights = tokens_for(settings, tokens), torch.rand(tokens, 3).to(backend.device)
    wild, tame = (
        guarded(make(settings), x, **routing, weights=weights)
        for routing in routings(backend.device, tokens, torch.int64)
    )
    assert_exact(wild.cpu(), tame.cpu())


@pytest.mark.parametrize("tokens", [5, 4100])
@each_index_dtype
@every_device
def test_permute_and_combine(backend, dtype, tokens):
    """Over 12,288 slots, the sort takes two launches. The ids then serve as rows."""
    x, weights = torch.randint(-9, 10, (tokens, 8)).float(), torch.ones(tokens, 3)
    wild, tame = (routing["ids"] for routing in routings(backend.device, tokens, dtype))
    with poisoned_results():
        permuted = moiety.permute(place(x, x.dtype, backend.device), wild, EXPERTS)
        out = moiety.combine(place(x[:5], x.dtype, backend.device), wild, weights.to(backend.device))
    for actual, expected in zip(permuted, oracle.permute(x, tame.cpu(), EXPERTS), strict=True):
        assert_exact(actual.cpu(), expected)
    assert_exact(out.cpu(), oracle.combine(x[:5], tame.cpu(), weights))


@each_index_dtype
@every_device
def test_the_routers_backward_pass(backend, dtype):
    logits, d_weights = (
        place(torch.randn(9, columns), torch.float32, backend.device) for columns in (EXPERTS, 3)
    )
    with poisoned_results():
        wild, tame = (
            moiety.route_backward(d_weights, logits, **routing, renormalize=False)
            for routing in routings(backend.device, 9, dtype)
        )
    assert same_bits(wild, tame) and wild.cpu().isfinite().all()
