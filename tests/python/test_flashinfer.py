"""The adapter for FlashInfer's layer, against that layer's formula."""

import inspect

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32
from support.backends import every_device
from support.compare import assert_layer_close, raises
from torch.autograd import forward_ad

from moiety.compat import ActivationType, _flashinfer, cutlass_fused_moe, forget_weights

E4M3 = torch.float8_e4m3fn
EXPERTS, HIDDEN, WIDTH = 4, 256, 128
KINDS = "gelu relu silu swiglu geglu swiglu relu2 swiglu_step geglu_tanh identity situ"
SWIGLU = oracle.Activation("swiglu", layout="up_gate")


def layer(device="cpu", dtype=BF16, gates=2, tokens=150):
    """The first five arguments."""
    x = torch.randn(tokens, HIDDEN)
    w1 = torch.randn(EXPERTS, gates * WIDTH, HIDDEN) * HIDDEN**-0.5
    w2 = torch.randn(EXPERTS, HIDDEN, WIDTH) * WIDTH**-0.5
    ids, weights = torch.rand(tokens, EXPERTS).argsort(1)[:, :2].int(), torch.rand(tokens, 2) + 0.1
    return x.to(device, dtype), ids.to(device), weights.to(device), w1.to(device, dtype), w2.to(device, dtype)


def formula(x, ids, weights, w1, w2, activation=SWIGLU, **options):
    return oracle.fused_moe(x, w1, w2, ids, weights, activation, **options)


def per_tensor(device="cpu"):
    """A call's first seven arguments, and its result."""
    x, ids, weights, w1, w2 = layer(device, FP32)
    s_x, s_a2 = x.abs().max() / 448, torch.tensor(20 / 448, device=device)
    s_w1, s_w2 = (w.abs().amax((1, 2), keepdim=True) / 448 for w in (w1, w2))
    x, w1, w2 = ((v / scale).clamp(-448, 448).to(E4M3) for v, scale in ((x, s_x), (w1, s_w1), (w2, s_w2)))
    scales = [s_w1.flatten() * s_x, 1 / s_a2, s_w2.flatten() * s_a2, s_x]
    expected = formula(x.double() * s_x, ids, weights, w1.double() * s_w1, w2.double() * s_w2)
    return [x, ids, weights, w1, w2, BF16, scales], expected


def in_blocks(device="cpu"):
    x, ids, weights, *matrices = layer(device)
    scales = [
        (torch.rand(EXPERTS, w.shape[1] // 128, w.shape[2] // 128) + 0.5).to(device) / 64 for w in matrices
    ]
    codes = [(w * 64).to(E4M3) for w in matrices]
    spread = [scale.repeat_interleave(128, 1).repeat_interleave(128, 2) for scale in scales]
    expected = formula(x, ids, weights, *(w.double() * s for w, s in zip(codes, spread, strict=True)))
    return [x, ids, weights, *codes, BF16, scales], expected


def assert_fp8_close(actual, expected, roundings, static=False):
    """A GPU rounds rows to e4m3, each time by about 2.7% in L2, and a GLU has two such factors."""
    if not (actual.is_cuda or static):  # a static scale rounds on every device
        return assert_layer_close(actual, expected)
    errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.mean() < 0.032 * roundings**0.5 and errors.max() < 2**-4 * roundings**0.5
    return None


def test_the_order_of_the_arguments():
    names = """input token_selected_experts token_final_scales fc1_expert_weights fc2_expert_weights
        output_dtype quant_scales fc1_expert_biases fc2_expert_biases input_sf swiglu_alpha swiglu_beta
        swiglu_limit tp_size tp_rank ep_size ep_rank cluster_size cluster_rank output enable_alltoall
        use_deepseek_fp8_block_scale use_w4_group_scaling use_mxfp8_act_scaling min_latency_mode
        use_packed_weights use_wfp4afp8_humming tune_max_num_tokens enable_pdl activation_type
        swizzled_input_sf use_fused_finalize profile_ids workspace_buffer"""
    assert inspect.getfullargspec(inspect.unwrap(cutlass_fused_moe)).args == names.split()


@every_device
def test_unquantized(backend):
    call = layer(backend.device)
    out = cutlass_fused_moe(*call, BF16, None)[0]
    assert_layer_close(out, formula(*call))
    given = torch.empty_like(out)
    with torch.autocast(backend.device, FP16):
        assert cutlass_fused_moe(*call, BF16, [], output=given)[0] is given
    assert torch.equal(given, out)


@pytest.mark.parametrize(("number", "kind"), list(enumerate(KINDS.split())))
def test_every_activation(number, kind):
    x, *rest = layer(dtype=FP32, gates=oracle.rows_per_column(kind), tokens=9)
    call = (x * 5, *rest)  # past the clamps
    out = cutlass_fused_moe(*call, FP32, None, activation_type=number)[0]
    assert_layer_close(out, formula(*call, oracle.Activation(kind, layout="up_gate")))


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("Swiglu", ("swiglu_alpha", "swiglu_beta", "swiglu_limit")),
        ("SwigluBias", (1.0, 0.0, "swiglu_limit")),
        ("SwigluBias", ("swiglu_alpha", 0.0, torch.inf)),
        ("SwigluStep", (1.0, 0.0, "swiglu_limit")),
        ("Situ", ("situ_beta", 25.0, torch.inf)),
        ("Situ", (4.0, "situ_linear_beta", torch.inf)),
    ],
)
def test_parameters_for_each_expert(kind, columns):
    call, number = layer(dtype=FP32, tokens=9), ActivationType[kind]
    given = {name: torch.rand(EXPERTS) + 0.5 for name in columns if isinstance(name, str)}
    table = torch.stack([given[c] if c in given else torch.full((EXPERTS,), c) for c in columns], 1)
    out = cutlass_fused_moe(*call, FP32, None, activation_type=number, **given)[0]
    activation = oracle.Activation(KINDS.split()[number], layout="up_gate")
    assert_layer_close(out, formula(*call, activation, expert_activation=table))


@every_device
def test_tensor_and_expert_parallel_ranks_sum_to_the_layer(backend):
    x, ids, weights, w1, w2 = call = layer(backend.device)
    bias1, bias2 = (torch.randn(EXPERTS, n).to(x) for n in (2 * WIDTH, HIDDEN))
    total = 0
    for ep_rank, own in enumerate(torch.arange(EXPERTS).chunk(2)):
        for tp_rank, columns in enumerate(torch.arange(WIDTH).chunk(2)):
            rows = torch.cat([columns, columns + WIDTH])
            matrices = w1[own][:, rows].contiguous(), w2[own][..., columns].contiguous()
            biases = bias1[own][:, rows], bias2[own]
            ranks = 2, tp_rank, 2, ep_rank
            part = cutlass_fused_moe(x, ids, weights, *matrices, BF16, None, *biases, *[None] * 4, *ranks)[0]
            total = total + part.double()
    assert_layer_close(total.to(BF16), formula(*call, bias1=bias1, bias2=bias2))


@every_device
def test_fp8(backend):
    call, expected = per_tensor(backend.device)
    assert_fp8_close(cutlass_fused_moe(*call)[0], expected, 1, static=True)


@every_device
@pytest.mark.parametrize("factors", [[1], [1, 4, 16, 0.3]])
def test_the_activations_are_rounded_by_their_static_scales(backend, factors):
    """One for all experts, or one for each. The larger factors clip."""
    (x, ids, weights, w1, w2, _, (dequantize1, quantize2, dequantize2, s_x)), _ = per_tensor(backend.device)
    factors = 8 * torch.tensor(factors, device=backend.device)
    scales = [dequantize1, quantize2 * factors, dequantize2 / factors, s_x]
    ups, gates = (x.double() @ w1.double().mT * dequantize1[:, None, None]).chunk(2, -1)
    hidden = (ups * torch.nn.functional.silu(gates) * scales[1][:, None, None]).clamp(-448, 448)
    each = hidden.to(E4M3).double() @ w2.double().mT * scales[2][:, None, None]
    expected = torch.einsum("eth,tke,tk->th", each, torch.eye(EXPERTS).to(each)[ids], weights.double())
    options = {"ep_size": 2, "ep_rank": 1}
    out = cutlass_fused_moe(x, ids + EXPERTS, weights, w1, w2, BF16, scales, **options)[0]
    # About 1 in 30 activations takes the next code for having been bfloat16 first.
    assert (out - expected).norm() < 0.02 * expected.norm()


@every_device
def test_fp8_blocks(backend):
    call, expected = in_blocks(backend.device)
    assert_fp8_close(cutlass_fused_moe(*call, use_deepseek_fp8_block_scale=True)[0], expected, 3)


def negate(w):
    w.data.view(torch.uint8).bitwise_xor_(0x80)


@pytest.mark.parametrize("make", [per_tensor, in_blocks])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_result_follows_writes_that_torch_does_not_count(make, mode):
    with mode():
        call, options = make()[0], {"use_deepseek_fp8_block_scale": make is in_blocks}
        first = cutlass_fused_moe(*call, **options)[0]
        negate(call[4])
        assert torch.equal(cutlass_fused_moe(*call, **options)[0], -first)
        call[6][1 if make is in_blocks else 2].data.mul_(2)
        assert torch.equal(cutlass_fused_moe(*call, **options)[0], -2 * first)
        forget_weights()
        assert torch.equal(cutlass_fused_moe(*call, **options)[0], -2 * first)


@pytest.mark.parametrize("make", [per_tensor, in_blocks])
def test_weights_are_read_in_place(monkeypatch, make):
    call, seen = make()[0], {}
    monkeypatch.setattr(_flashinfer, "fused_moe", lambda x, **arguments: seen.update(arguments))
    cutlass_fused_moe(*call, use_deepseek_fp8_block_scale=make is in_blocks)
    for name, given in (("w1", call[3]), ("w2", call[4])):
        assert given.data_ptr() in [tensor.data_ptr() for tensor in seen[name].tensors().values()]


@pytest.mark.gpu
@pytest.mark.parametrize("make", [per_tensor, in_blocks])
def test_a_graph_follows_a_write(make):
    call, options = make("cuda")[0], {"use_deepseek_fp8_block_scale": make is in_blocks}
    cutlass_fused_moe(*call, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cutlass_fused_moe(*call, **options)[0]
    negate(call[4])
    call[6][0].mul_(0.5)
    graph.replay()
    assert torch.equal(out, cutlass_fused_moe(*call, **options)[0])


def test_no_routing_weights_are_ones_and_the_result_is_a_list_of_four():
    x, ids, weights, w1, w2 = layer(tokens=9)
    result = cutlass_fused_moe(x, ids, None, w1, w2, BF16, None)
    assert_layer_close(result[0], formula(x, ids, torch.ones_like(weights), w1, w2))
    assert isinstance(result, list)
    rest = [((1,), torch.int32), ((EXPERTS, 9), FP32), ((EXPERTS,), torch.int32)]
    assert [(tensor.shape, tensor.dtype) for tensor in result[1:]] == rest


@pytest.mark.parametrize("place", [0, 2, 3])
def test_a_backward_pass_is_refused(place):
    call = layer(tokens=9)
    expected = cutlass_fused_moe(*call, BF16, None)[0]
    call[place].requires_grad_()
    out = cutlass_fused_moe(*call, BF16, None)[0]
    assert torch.equal(out, expected)
    with raises(NotImplementedError, "cutlass_fused_moe has no backward pass"):
        (call[0] + out).sum().backward()


def test_a_tangent_of_a_scale_is_refused():
    call, _ = per_tensor()
    with forward_ad.dual_level():
        call[6][0] = forward_ad.make_dual(call[6][0], torch.ones(EXPERTS))
        with raises(NotImplementedError, "forward-mode tangent"):
            cutlass_fused_moe(*call)


def test_other_modes_and_bad_arguments():
    names = inspect.signature(cutlass_fused_moe).parameters
    plain, fp8 = (dict(zip(names, call, strict=False)) for call in ((*layer(), BF16, None), per_tensor()[0]))
    w1, scales, blocks = (
        plain["fc1_expert_weights"],
        fp8["quant_scales"],
        {"use_deepseek_fp8_block_scale": True},
    )
    for error, words, change in [
        (NotImplementedError, "from_nvfp4", {"fc1_expert_weights": w1.view(torch.int64), "input_sf": w1}),
        (NotImplementedError, "from_integers", {"fc1_expert_weights": w1.view(torch.uint8)}),
        (NotImplementedError, "use_w4_group_scaling|from_mxfp4", {"use_w4_group_scaling": True}),
        (NotImplementedError, "use_packed_weights|from_gptq", {"use_packed_weights": True}),
        (NotImplementedError, "use_mxfp8_act_scaling|from_fp8", {"use_mxfp8_act_scaling": True}),
        (NotImplementedError, "humming|from_mxfp4", {"use_wfp4afp8_humming": True}),
        (NotImplementedError, "min_latency_mode|small batches", {"min_latency_mode": True}),
        (NotImplementedError, "cluster", {"cluster_size": 2}),
        (NotImplementedError, "input_sf|x_scale", {"input_sf": w1}),
        (NotImplementedError, "activation 12|moiety.grouped_gemm", {"activation_type": 12}),
        (NotImplementedError, "backend 'cake'", {"backend": "cake"}),
        (ValueError, "ep_rank is 2", {"ep_size": 2, "ep_rank": 2}),
        (ValueError, "4 items; expected 0 for unquantized", {"quant_scales": scales}),
        (ValueError, "swiglu_limit has shape [3]; expected [4]", {"swiglu_limit": torch.ones(3)}),
        (ValueError, "situ_beta is given|swiglu has no such", {"situ_beta": torch.ones(EXPERTS)}),
        (ValueError, "swiglu_limit is given", {"swiglu_limit": torch.ones(EXPERTS), "activation_type": 4}),
        (
            NotImplementedError,
            "quant_scales[1] for each expert",
            fp8 | {"quant_scales": [scales[0]] * 4, "swiglu_limit": torch.ones(EXPERTS)},
        ),
        (TypeError, "output is torch.float32", {"output": plain["input"].float()}),
        (TypeError, "bfloat16; expected float8_e4m3fn", blocks),
        (TypeError, "input is torch.bfloat16; expected float8", fp8 | {"input": plain["input"]}),
        (ValueError, "0 items; expected 4 for FP8", fp8 | {"quant_scales": None}),
        (
            ValueError,
            "expected [4, 2, 2]",
            fp8 | blocks | {"input": plain["input"], "quant_scales": scales[:2]},
        ),
    ]:
        with raises(error, words):
            cutlass_fused_moe(**plain | change)


@pytest.mark.parametrize("quantized", [False, True])
def test_under_torch_compile(quantized):
    call = per_tensor()[0] if quantized else (*layer(), BF16, None)
    expected = cutlass_fused_moe(*call)[0]
    compiled = torch.compile(
        lambda: cutlass_fused_moe(*call)[0], fullgraph=not quantized, backend="aot_eager"
    )
    for _ in range(2):
        assert torch.equal(compiled(), expected)
    if quantized:
        negate(call[4])
        assert torch.equal(compiled(), -expected)
