"""Adapters in a layer of a few tokens, which is not sorted."""

import pytest
import torch
from support import lora as reference
from support import oracle
from support.arrays import FP16, FP32
from support.backends import native
from support.card import CARD
from support.compare import assert_close, raises
from support.forcing import SMALL_BATCH
from support.gradients import with_biases
from support.lora import as_pair, each_factor, layer_call, normal, on_cpu, random_lora

import moiety

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(CARD is not None and CARD.architecture < 80, reason="the kernel needs cp.async"),
]


def few(dtype=None, tokens=5, **options):
    return layer_call("cuda", dtype, tokens, **options)


def several(**options):
    """Two of its tokens have no adapter."""
    return few(count=3, **options) | {"adapters": torch.tensor([2, -1, 0, 2, 3]).cuda()}


def changed(call, change):
    return call | {name: each_factor(change, call[name]) for name in ("lora1", "lora2")}


def of_rank(call, rank):
    x = call["x"]
    return call | {f"lora{i}": random_lora(call[f"w{i}"].shape, rank, x.dtype, x.device) for i in "12"}


def only_ups(call):
    return call | {"lora1": (None, call["lora1"][1])}


CASES = {
    "one_token": lambda: few(tokens=1),
    "only_lora1": lambda: few() | {"lora2": None},
    "only_lora2": lambda: few(wide="ab") | {"lora1": None},
    "several": lambda: several(shared="a", wide="a"),
    "shared_b": lambda: few(tokens=8, shared="b"),
    "weight_on_input": lambda: with_biases(few()) | {"weight_on_input": True},
    "biases": lambda: with_biases(few()) | {"expert_activation": (torch.rand(4, 3) + 0.5).cuda()},
    "shard": lambda: several() | {"first_expert": 1},
    "no_local_slot": lambda: few() | {"first_expert": 9},
    "float16": lambda: few(FP16),
    "transposed": lambda: changed(few(), lambda factor: factor.mT.contiguous().mT),
    "rank_1": lambda: of_rank(few(), 1),
    "rank_256": lambda: of_rank(few(tokens=2), 256),
    "wide_rows": lambda: of_rank(few(tokens=1, hidden=2312, width=8), 24),
    "wide_experts": lambda: few(tokens=1, hidden=16, width=2120),
    "capped": lambda: several() | {"max_sms": 3},
    "only_ups": lambda: only_ups(as_pair(few(), "up_gate")),
    **{layout: lambda layout=layout: as_pair(few(width=40), layout) for layout in oracle.LAYOUTS},
}


def check(call, values=None):
    meaning = {name: value for name, value in (call | (values or {})).items() if name != "max_sms"}
    expected = reference.fused_moe(**on_cpu(meaning)).detach()
    assert_close(SMALL_BATCH.fused_moe(**call).cpu(), expected, roundings=3)


@pytest.mark.parametrize("case", CASES)
def test_against_merged_weights(case):
    check(CASES[case]())


def test_an_activation_with_no_gates():
    call = few(width=64)
    check(of_rank(call | {"w1": call["w1"][:, :64].contiguous(), "activation": "gelu"}, 16))


@pytest.mark.parametrize("name", ["int4", "mxfp4", "fp8_block"])
def test_quantized_weights(name):
    call = several(width=128)
    quantized = {key: moiety.quantize(call[key].cpu(), name) for key in ("w1", "w2")}
    values = {key: q.dequantize(FP32) for key, q in quantized.items()}
    check(call | {key: q.to("cuda") for key, q in quantized.items()}, values)


def test_a_broken_adapter_reaches_only_its_own_tokens():
    call = several()
    sound = SMALL_BATCH.fused_moe(**call).cpu()
    call["lora1"].a[0], call["lora2"].b[1] = torch.nan, torch.nan
    broken = SMALL_BATCH.fused_moe(**call).cpu()
    assert broken[2].isnan().all()
    assert torch.equal(broken[[0, 1, 3, 4]], sound[[0, 1, 3, 4]])


def test_a_layer_with_a_router_and_a_shared_expert_takes_four_launches():
    call = several()
    x = call["x"]
    router, *shared = (normal(*shape).to(x.dtype) for shape in [(4, 128), (48, 128), (128, 24)])
    layer = moiety.MoE(
        **{name: call[name] for name in ("w1", "w2", "lora1", "lora2")},
        top_k=2,
        router_weight=router.cuda(),
        shared=moiety.SharedExpert(*(w.cuda() for w in shared)),
    )
    plan = moiety.explain(layer, x, adapters=call["adapters"])
    assert [kernel.step for kernel in plan.kernels] == ["router linear", "up", "adapters", "down"]
    ids, weights = oracle.route(x.cpu().double() @ router.double().T, 2)
    expected = reference.fused_moe(**on_cpu(call | {"ids": ids, "weights": weights})).detach()
    expected += oracle.shared_expert(x.cpu().double(), "swiglu", *shared)
    assert_close(layer(x, adapters=call["adapters"]).cpu(), expected, roundings=3)


def test_it_is_not_batch_invariant():
    with raises(ValueError, "small_batch|is not batch-invariant with adapters"):
        moiety.fused_moe(**native(few()), batch_invariant=True, tactic="small_batch")
