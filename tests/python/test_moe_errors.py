"""What the layer object refuses."""

import pytest
import torch
from support.arrays import BF16, FP16
from support.compare import raises

import moiety


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


SHARED = moiety.SharedExpert(zeros(10, 16), zeros(16, 5))
GOOD = {"w1": zeros(6, 48, 16), "w2": zeros(6, 16, 24), "top_k": 2}
IDS, WEIGHTS = zeros(4, 2, dtype=torch.int32), zeros(4, 2)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"top_k": 7}, ValueError, "top_k is 7|6 experts"),
        ({"groups": 4}, ValueError, "groups is 4|6 experts"),
        ({"score": "max"}, ValueError, "score is 'max'"),
        ({"w1": None}, TypeError, "w1|array|NoneType"),
        ({"w1": []}, ValueError, "w1|0 experts"),
        ({"w1": zeros(6, 48, 16, dtype=torch.int32)}, TypeError, "w1|int32"),
        ({"w2": zeros(6, 16, 25)}, ValueError, "w2|[6, 16, 25]|expected [6, 16, 24]"),
        ({"w2": zeros(6, 16, 24, dtype=FP16)}, TypeError, "w2|float16|bfloat16|w1"),
        ({"expert_activation": zeros(6, 2)}, ValueError, "expert_activation|[6, 2]|expected [6, 3]"),
        ({"expert_activation": zeros(6, 3), "activation": "reglu"}, ValueError, "reglu has no parameters"),
        ({"router_weight": zeros(6, 17)}, ValueError, "router_weight|[6, 17]|16]"),
        ({"router_weight": zeros(6, 16).half()}, TypeError, "router_weight|float16|bfloat16"),
        ({"router_weight": zeros(5, 16)}, ValueError, "6 experts|first_expert 0|5"),
        ({"router_bias": zeros(6)}, ValueError, "router_bias|router_weight"),
        ({"router_weight": zeros(8, 16), "selection_bias": zeros(6)}, ValueError, "selection_bias|[6]|[8]"),
        ({"router_weight": zeros(8, 16), "num_experts": 9}, ValueError, "router_weight|[8, 16]|[9, 16]"),
        ({"num_experts": 8, "expert_map": IDS[0]}, ValueError, "expert_map|[2]|[8]"),
        ({"num_experts": 8, "first_expert": 3}, ValueError, "6 experts|first_expert 3|8"),
        ({"num_experts": 2**40}, ValueError, "num_experts|4096"),
        ({"first_expert": 2**63 - 1}, ValueError, "first_expert"),
        ({"first_expert": 1, "expert_map": IDS[0]}, ValueError, "first_expert|expert_map"),
        ({"shared": tuple(SHARED)}, TypeError, "shared|SharedExpert|tuple"),
        ({"shared": SHARED._replace(w2=None)}, TypeError, "shared.w2|array"),
        ({"shared": SHARED._replace(w1=zeros(11, 16))}, ValueError, "shared.w1|[11, 16]|even"),
        ({"shared": SHARED._replace(w2=zeros(16, 10))}, ValueError, "shared.w2|[16, 10]|expected [16, 5]"),
        ({"shared": SHARED._replace(gate=zeros(1, 16))}, ValueError, "shared.gate|[1, 16]|expected [16]"),
        ({"shared": SHARED, "first_expert": 6}, ValueError, "shared expert|expert_parallel"),
        ({"expert_parallel": (0, 2)}, ValueError, "expert_parallel is 0 of 2|num_experts"),
        ({"expert_parallel": (1, 2), "num_experts": 12}, ValueError, "6 of 12 experts|first_expert"),
        ({"dtype": FP16}, TypeError, "w1|bfloat16|float16, like dtype"),
        ({"tensor_parallel": (2, 2)}, ValueError, "tensor_parallel is 2 of 2"),
        ({"expert_parallel": (0, 0)}, ValueError, "expert_parallel|1 or more"),
        ({"expert_parallel": 1}, TypeError, "expert_parallel|pair|int"),
        ({"max_workspace_bytes": 0}, ValueError, "max_workspace_bytes|positive"),
    ],
)
def test_a_bad_layer_is_refused(change, error, words):
    with raises(error, f"MoE: |{words}"):
        moiety.MoE(**GOOD | change)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({}, ValueError, "no router_weight|logits|ids and weights"),
        ({"logits": zeros(4, 5)}, ValueError, "logits|[4, 5]|expected [4, 6]"),
        ({"logits": zeros(4, 6), "ids": IDS, "weights": WEIGHTS}, ValueError, "logits|ids"),
        ({"ids": IDS}, ValueError, "ids|weights|both"),
        ({"logits": zeros(4, 6), "weights": WEIGHTS}, ValueError, "ids|weights|both"),
        ({"ids": IDS[:, :1], "weights": WEIGHTS[:, :1]}, ValueError, "ids|[4, 1]|expected [4, 2]"),
        ({"x": zeros(4, 15), "logits": zeros(4, 6)}, ValueError, "x|[4, 15]|16]"),
        ({"x": zeros(4, 16, dtype=FP16), "logits": zeros(4, 6)}, TypeError, "x|float16|bfloat16"),
        ({"out": GOOD["w1"][0, :4], "logits": zeros(4, 6)}, ValueError, "out overlaps w1"),
    ],
)
def test_a_bad_call_is_refused(call, error, words):
    with raises(error, f"MoE: |{words}"):
        moiety.MoE(**GOOD)(**{"x": zeros(4, 16)} | call)


def test_bad_shards_and_preparations_are_refused():
    layer = moiety.MoE(**GOOD)
    for kind in ("expert_parallel", "tensor_parallel"):
        with raises(ValueError, f"MoE: {kind}|3 of 2"):
            layer.shard(**{kind: (3, 2)})
        with raises(ValueError, "once"):
            layer.shard(**{kind: (0, 2)}).shard(**{kind: (0, 2)})
    for tokens in (0, 2**31):
        with raises(ValueError, f"max_tokens is {tokens}"):
            layer.prepare(tokens)
    with raises(TypeError, "out_dtype|int32"):
        layer.prepare(4, out_dtype=torch.int32)
