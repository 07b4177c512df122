"""A layer is composed once: autograd, torch.compile and the module all get the same one."""

import pytest
import torch
from support import oracle, process
from support.arrays import BF16, FP32
from support.autograd import assert_gradients_match, assert_same_bits, gradients
from support.backends import every_device
from support.calls import random_layer, random_moe
from support.card import half
from support.compare import assert_layer_close, raises
from support.formats import E4M3
from support.layers import FEW, MANY, make, tokens_for
from torch.autograd import forward_ad

import moiety.nn


@pytest.mark.parametrize("experts", [6, 8])
@every_device
def test_an_invariant_layer_is_so_under_autograd(backend, experts):
    settings = random_moe(backend.device, experts, hidden=1024) | {"batch_invariant": True}
    layer, x = make(settings), tokens_for(settings, 300).clone()
    served = layer(x)
    for tokens in (1, FEW, MANY, 300):
        assert_same_bits(layer(x[:tokens].clone().requires_grad_()).detach(), served[:tokens])


@every_device
def test_the_module_is_the_layer(backend):
    module = moiety.nn.MoE(64, 32, 8, 2, shared_intermediate=48, shared_gate=True)
    module.to(backend.device, half(backend.device))
    shared = moiety.SharedExpert(module.shared_w1, module.shared_w2, gate=module.shared_gate)
    layer = moiety.MoE(module.w1, module.w2, 2, router_weight=module.router_weight, shared=shared)
    call = {"x": torch.randn(MANY, 64).to(module.w1)}
    assert_same_bits(gradients(module, call), gradients(layer, call))
    with torch.no_grad():
        assert_same_bits(module(call["x"][:FEW]), layer(call["x"][:FEW]))


def test_the_balance_loss_alone_trains_the_router():
    module, x = moiety.nn.MoE(32, 16, 6, 2), torch.randn(20, 32)
    [actual] = torch.autograd.grad(module(x, return_loss=True)[1], module.router_weight)
    logits = x @ module.router_weight.T
    loss = moiety.nn.load_balancing_loss(logits, moiety.route(logits, 2).ids)
    torch.testing.assert_close(actual, torch.autograd.grad(loss, module.router_weight)[0])


def test_parts_that_a_call_does_not_read_get_no_gradient():
    settings = random_moe("cpu") | {"bias2": torch.randn(6, 136)}
    unread = [settings["router_weight"], settings["bias2"], *settings["shared"].values()]
    layer = make(settings | {"expert_parallel": (1, 2), "tensor_parallel": (1, 2), "num_experts": 6})
    for array in unread:
        array.requires_grad_()
    logits = torch.randn(9, 6, requires_grad=True)
    layer(tokens_for(settings, 9), logits).sum().backward()
    assert logits.grad.any()
    assert [array.grad for array in unread] == [None] * len(unread)


@pytest.mark.parametrize("tokens", [FEW, 2048])
@every_device
def test_a_float32_router_is_not_rounded(backend, tokens):
    settings = random_moe(backend.device, experts=32)
    router, gate = torch.randn(32, 136).to(backend.device) / 12, torch.randn(136).to(backend.device) / 12
    settings["router_weight"], settings["shared"]["gate"] = router, gate
    x = tokens_for(settings, tokens)
    assert_layer_close(make(settings)(x), oracle.moe(x, **settings))


@every_device
def test_a_float32_router_has_a_gradient(backend):
    settings = random_moe(backend.device)
    del settings["router_weight"]
    assert_gradients_match(
        lambda x, router: make(settings | {"router_weight": router})(x),
        lambda x, router: oracle.moe(x, router_weight=router, **settings),
        {"x": tokens_for(settings, MANY).clone(), "router": torch.randn(6, 136).to(backend.device) / 12},
    )


def test_a_router_of_another_16_bit_dtype_is_refused():
    settings = random_moe("cpu", dtype=BF16)
    with raises(TypeError, "router_weight has dtype float16"):
        make(settings | {"router_weight": settings["router_weight"].half()})


@pytest.mark.parametrize("grad", [False, True])
def test_a_tangent_is_refused_and_never_dropped(grad):
    call, settings = random_layer("cpu", dtype=FP32), random_moe("cpu", dtype=FP32)
    x = tokens_for(settings, FEW)
    with forward_ad.dual_level(), torch.set_grad_enabled(grad):

        def dual(tensor):
            return forward_ad.make_dual(tensor.clone().requires_grad_(grad), torch.ones_like(tensor))

        for refused in (
            lambda: moiety.fused_moe(**call | {"x": dual(call["x"])}),
            lambda: moiety.fused_moe(**call | {"w2": list(dual(call["w2"]))}),
            lambda: moiety.route(dual(x), 2),
            lambda: moiety.grouped_sum(dual(x), torch.tensor([FEW])),
            lambda: make(settings)(dual(x)),
            lambda: make(settings | {"w1": dual(settings["w1"])})(x),
            lambda: moiety.nn.MoE(136, 8, 4, 2)(dual(x)),
        ):
            with raises(NotImplementedError, "forward-mode"):
                refused()
        assert_layer_close(moiety.fused_moe(**call), oracle.fused_moe(**call))


def test_a_tangent_is_refused_by_a_transform_and_in_a_graph():
    logits = torch.randn(3, 8)

    def weights(logits):
        return moiety.route(logits, 2).weights

    with raises(NotImplementedError, "forward-mode"):
        torch.func.jvp(weights, (logits,), (logits,))
    with forward_ad.dual_level(), pytest.raises(Exception, match="forward-mode"):
        torch.compile(weights, backend="eager")(forward_ad.make_dual(logits, logits.clone()))


def test_quantized_weights_of_numpy_pass_gradients():
    call = random_layer("cpu", dtype=FP32)
    of_torch = call | {name: moiety.quantize(call[name], "int8") for name in ("w1", "w2")}
    of_numpy = call | {name: moiety.quantize(call[name].numpy(), "int8") for name in ("w1", "w2")}
    assert_same_bits(gradients(moiety.fused_moe, of_numpy), gradients(moiety.fused_moe, of_torch))


def test_quantized_weights_that_change_before_the_backward_pass_are_noticed():
    call = random_layer("cpu")
    w2 = moiety.quantize(call["w2"], "int8")
    out = moiety.fused_moe(**call | {"w2": w2, "x": call["x"].clone().requires_grad_()})
    w2.copy_(-call["w2"])
    with raises(RuntimeError, "modified by an inplace operation"):
        out.sum().backward()


def test_autocast_leaves_the_scales_of_quantized_weights_in_a_graph():
    call = random_layer("cpu", hidden=128, width=128, dtype=FP32)
    call["w2"] = moiety.QuantizedWeights.from_fp8(
        call["w2"].to(E4M3), torch.rand(len(call["w2"])), copy=False
    )
    with torch.autocast("cpu", BF16):
        compiled = torch.compile(moiety.fused_moe, backend="aot_eager", fullgraph=True)
        assert_same_bits(compiled(**call), moiety.fused_moe(**call))


@pytest.mark.slow
def test_an_exported_module_loads_in_a_new_process(tmp_path):
    module, x = moiety.nn.MoE(32, 16, 4, 2, shared_intermediate=8), torch.randn(5, 32)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "program.pt2")
    torch.save((x, module(x).detach()), tmp_path / "case")
    printed = process.run(f"""
        import torch, moiety.nn
        x, expected = torch.load("{tmp_path}/case")
        print(torch.equal(torch.export.load("{tmp_path}/program.pt2").module()(x), expected))
    """)
    assert printed == "True"
