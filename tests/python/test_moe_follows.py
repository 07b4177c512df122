"""A layer and its shards compute with their arrays as those are now."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import oracle, process
from support.arrays import FP32
from support.autograd import assert_same_bits, gradients
from support.backends import every_device
from support.calls import random_moe
from support.compare import assert_layer_close, raises, relative_error
from support.layers import FEW, all_shards, make, tokens_for

import moiety.nn


def arrays_of(settings):
    return [settings[name] for name in ("w1", "w2", "router_weight")] + list(settings["shared"].values())


def give_other_memory(array):
    array.data = -array.data.clone()


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda a: a.data.neg_(), give_other_memory, lambda a: a.share_memory_().data.neg_()],
    ids=["in place", "other memory", "shared memory"],
)
def test_a_layer_follows_its_tensors(change, grad):
    settings = random_moe("cpu")
    layer, x = make(settings), tokens_for(settings, FEW)
    layer(x)
    for array in arrays_of(settings):
        change(array)
    assert_layer_close(layer(x.requires_grad_(grad)).detach(), oracle.moe(x.detach(), **settings))


def test_a_layer_follows_another_view_of_the_same_memory():
    settings = random_moe("cpu", hidden=72)
    layer, x = make(settings), tokens_for(settings, FEW)
    settings["w2"].data = settings["w2"].data.mT
    assert_layer_close(layer(x), oracle.moe(x, **settings))


@every_device
def test_a_layer_over_a_module_follows_its_conversions(backend):
    module, other = (moiety.nn.MoE(32, 16, 4, 2, device=backend.device) for _ in range(2))
    layer, x = moiety.MoE(**dict(module.named_parameters()), top_k=2), torch.randn(5, 32).to(backend.device)
    module.half().float().load_state_dict(other.state_dict())
    with torch.no_grad():
        assert_same_bits(layer(x), other(x))
        module.half()
        with raises(TypeError, "x has dtype float32|float16"):
            layer(x)


def test_a_tensor_whose_memory_was_freed_is_refused():
    settings = random_moe("cpu")
    layer, x = make(settings), tokens_for(settings, FEW)
    settings["w2"].untyped_storage().resize_(0)
    with raises(ValueError, "MoE: w2|freed"):
        layer(x)


@pytest.mark.parametrize("scale", [torch.ones(1), np.ones(1, np.float32)], ids=["torch", "numpy"])
@every_device
def test_a_layer_follows_a_static_scale_on_the_host(backend, scale):
    settings = random_moe(backend.device)
    x = tokens_for(settings, FEW)
    settings["w1"], scale[0] = moiety.quantize(settings["w1"], "fp8"), 1
    layer = make(settings | {"x_scale": scale})
    scale[0] = 1 / 1024
    assert_same_bits(layer(x), make(settings | {"x_scale": 1 / 1024})(x))


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved"])
@every_device
def test_shards_follow_the_whole_layer(backend, layout):
    settings = random_moe(backend.device, dtype=FP32)
    settings |= {"bias1": torch.randn(6, 144).to(backend.device)}
    settings |= {"activation": oracle.Activation("swiglu", layout=layout)}
    whole, x = make(settings), tokens_for(settings, FEW)
    by_width = [whole.shard(tensor_parallel=(j, 2)) for j in range(2)]
    in_turn = [part.shard(expert_parallel=(i, 2)) for part in by_width for i in range(2)]
    at_once = all_shards(whole, 2, 2, place=torch.Tensor.detach)
    for array in [*arrays_of(settings), settings["bias1"]]:
        array.data.copy_(array.flip(0))
    for shards in (by_width, in_turn, at_once, pickle.loads(pickle.dumps(by_width))):
        assert_layer_close(sum(part(x) for part in shards), oracle.moe(x, **settings))


@pytest.mark.parametrize("through_tensors", [False, True])
@every_device
def test_shards_follow_quantized_weights(backend, through_tensors):
    old, new = (random_moe(backend.device, hidden=128, width=128, shared_width=64) for _ in range(2))
    x, shared = tokens_for(old, FEW), old["shared"]
    old |= {name: moiety.quantize(old[name], "int4", group_size=32) for name in ("w1", "w2")}
    shared["w2"] = moiety.quantize(shared["w2"], "int8")
    whole = make(old)
    place = {"cpu": lambda array: array.contiguous().cpu(), "cuda": lambda array: array.contiguous().cuda()}
    by_experts = [whole.shard(expert_parallel=(i, 2), place=place[backend.device]) for i in range(2)]
    by_both, ranks = all_shards(whole, 2, 2), [((i, 2), (j, 2)) for i in range(2) for j in range(2)]
    experts_first = [whole.shard(expert_parallel=e).shard(tensor_parallel=t) for e, t in ranks]
    width_first = [whole.shard(tensor_parallel=t).shard(expert_parallel=e) for e, t in ranks]
    for weights, values in (
        (old["w1"], new["w1"]),
        (old["w2"], new["w2"]),
        (shared["w2"], new["shared"]["w2"]),
    ):
        if not through_tensors:
            weights.copy_(values)
            continue
        for name, tensor in weights.clone().copy_(values).tensors().items():
            weights.tensors()[name].data.copy_(tensor)
    for shards in (by_experts, by_both, experts_first, width_first):
        assert relative_error(sum(part(x).float() for part in shards), whole(x).double()) < 1e-2


def quantized_settings(device):
    settings = random_moe(device, hidden=128, width=128, shared_width=64)
    x = tokens_for(settings, FEW).clone()
    settings |= {name: moiety.quantize(settings[name], "int4", group_size=32) for name in ("w1", "w2")}
    return settings | {"bias1": torch.randn(6, 256).to(device)}, x


def test_shards_follow_the_tensors_of_a_wrapper_that_is_gone():
    settings, x = quantized_settings("cpu")
    w2 = settings["w2"]
    shards = all_shards(make(settings | {"w2": type(w2).from_tensors(w2.layout, w2.tensors())}), 1, 2)
    w2.copy_(-w2.dequantize())
    assert relative_error(sum(part(x).float() for part in shards), make(settings)(x).double()) < 1e-2


def test_a_part_with_copies_lets_the_whole_layer_go():
    settings, x = quantized_settings("cpu")
    part = make(settings).shard(tensor_parallel=(0, 2), place=lambda array: array.contiguous())
    before, w1 = part(x), weakref.ref(settings.pop("w1"))
    assert w1() is None
    settings["shared"]["w1"].neg_()
    assert_same_bits(part(x), before)


@pytest.mark.slow
@every_device
def test_a_compiled_shard_follows_quantized_weights(backend):
    settings, x = quantized_settings(backend.device)
    part = make(settings).shard(expert_parallel=(1, 2), tensor_parallel=(1, 2))
    compiled = torch.compile(lambda x: part(x), backend="aot_eager", fullgraph=True)
    for name in ("w1", "w2"):
        before = compiled(x)
        settings[name].copy_(-settings[name].dequantize())
        after = compiled(x)
        assert_same_bits(after, part(x))
        assert not torch.equal(before, after)
    assert_same_bits(gradients(compiled, {"x": x}), gradients(part, {"x": x}))
    del settings["w1"], settings["w2"]
    assert_same_bits(compiled(x), after)


def test_a_deep_copy_of_a_module_has_a_layer_over_its_own_parameters():
    module, x = moiety.nn.MoE(32, 16, 4, 2), torch.randn(5, 32)
    module.layer = moiety.MoE(**dict(module.named_parameters()), top_k=2)
    other = copy.deepcopy(module)
    other.reset_parameters()
    assert_same_bits(other.layer(x), other(x))
    assert_same_bits(module.layer(x), module(x))


@pytest.mark.parametrize("kind", ["expert_parallel", "tensor_parallel", "a list"])
def test_views_that_a_module_has_left_behind_are_refused(kind):
    module, x = moiety.nn.MoE(32, 16, 4, 2), torch.randn(5, 32)
    settings = dict(module.named_parameters())
    if kind == "a list":
        layer = moiety.MoE(**settings | {"w2": list(module.w2)}, top_k=2)
    else:
        layer = moiety.MoE(**settings, top_k=2).shard(**{kind: (1, 2)})
    before = layer(x)
    module.share_memory()
    assert_same_bits(layer(x), before)
    module.half().float()
    with raises(ValueError, "given other memory|shard the layer again"):
        layer(x)


def test_a_shard_trains_the_whole_layer_step_after_step():
    settings = random_moe("cpu", dtype=FP32)
    w1, x = settings["w1"].requires_grad_(), tokens_for(settings, 9)
    whole = make(settings)
    shards = all_shards(whole, 1, 2)
    for _ in range(2):
        [gradient] = torch.autograd.grad(sum(part(x) for part in shards).sum(), w1)
        torch.testing.assert_close(gradient, torch.autograd.grad(whole(x).sum(), w1)[0])
        w1.data -= 0.01 * gradient


def test_a_layer_that_is_sent_to_a_pool_goes_on_working():
    printed = process.run("""
        import multiprocessing, operator, threading, torch, moiety
        w1, w2, router = torch.randn(8, 512, 256), torch.randn(8, 256, 256), torch.randn(8, 256)
        layer, x = moiety.MoE(w1, w2, 2, router_weight=router), torch.randn(64, 256)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            expected, done, same = layer(x), threading.Event(), []
            def serve():
                while not done.is_set():
                    same.append(torch.equal(layer(x), expected))
            thread = threading.Thread(target=serve)
            thread.start()
            there = pool.apply(operator.call, (layer, x.clone()))
            done.set()
            thread.join()
        print(torch.equal(there, expected), all(same), torch.equal(layer(x), expected), w1.is_shared())
    """)
    assert printed == "True True True False"
