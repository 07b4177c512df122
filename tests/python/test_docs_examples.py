"""The manual's Python examples run on the CPU, and give what the oracle gives.

Each test unpacks all of its page's examples, so a new example fails it until it is run too.
"""

from pathlib import Path

import pytest
import torch
from support import backward_gemms, formats, lora, oracle
from support.arrays import FP32, offsets_of
from support.calls import random_gemm, random_layer, random_moe
from support.checkpoints import MAKERS
from support.compare import assert_close, assert_exact, assert_layer_close
from support.gradients import assert_gradient_close, expected_gradients, random_like, with_biases
from support.layers import make, tokens_for
from support.manual import PAGES, ROOT, name_of_page, python_examples

import moiety
import moiety.nn

LAYER = ("x", "w1", "w2", "ids", "weights")
COUNTS = [40, 0, 131]
# These need their own libraries or processes.
RUN_ELSEWHERE = {
    "docs/checkpoints.md": "test_load_layer.py",
    "docs/distributed.md": "support/ranks.py",
    "docs/fine-tuning.md": "test_transformers_trainers.py",
    "docs/migration.md": "test_migration.py",
    "docs/quantized-models.md": "test_transformers_checkpoints.py",
    "docs/transformers.md": "test_transformers.py",
}


def examples(page):
    return python_examples(ROOT / page)


def run(example, **given):
    """The names that it leaves."""
    names = {"torch": torch, "moiety": moiety} | given
    exec(example.replace('"cuda"', '"cpu"').replace(".cuda()", ""), names)
    return names


def assert_is_the_layer(names, **changes):
    expected = oracle.fused_moe(**{name: names[name] for name in LAYER} | changes)
    assert_layer_close(names["out"], expected)


@pytest.mark.parametrize("page", [page for page in PAGES if python_examples(page)], ids=name_of_page)
def test_every_page_with_examples_has_a_test(page):
    name = name_of_page(page)
    assert name in RUN_ELSEWHERE or f'examples("{name}")' in Path(__file__).read_text()


def test_the_readme():
    """It chooses its own device."""
    [example], names = examples("README.md"), {}
    exec(example, names)
    assert_is_the_layer(names)


def test_the_python_interface(capsys):
    whole, in_parts = examples("docs/python-api.md")
    assert_is_the_layer(run(whole, **random_layer("cpu")))
    assert capsys.readouterr().out.startswith("fused_moe on ")
    assert_is_the_layer(run(in_parts, **random_layer("cpu"), num_experts=6))


def test_adapters():
    training, serving = examples("docs/adapters.md")
    call = random_layer("cpu")
    names = run(training, **call)
    assert_layer_close(names["out"].detach(), oracle.fused_moe(**call))  # b starts at 0
    assert names["b"].grad.any()
    lora2 = lora.random_lora(call["w2"].shape, 4, FP32, "cpu", count=2, scale=1.0)
    names = run(serving, **call, a2=lora2.a, b2=lora2.b)
    assert_close(names["out"], lora.fused_moe(**call, lora2=lora2, adapters=names["adapters"]), roundings=3)


def test_routing():
    [example] = examples("docs/routing.md")
    logits, bias = torch.randn(90, 32), torch.randn(32) / 8
    names = run(example, **random_layer("cpu", experts=32), logits=logits, bias=bias)
    ids, weights = oracle.route(logits, 8, "sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)
    assert_is_the_layer(names, ids=ids, weights=weights)


def test_quantization():
    quantizing, joining, reloading, permitting = examples("docs/quantization.md")
    for example in (quantizing, permitting):
        names = run(example, **random_layer("cpu"))
        assert_is_the_layer(names, w1=names["w1"].dequantize(), w2=names["w2"].dequantize())
    (_, gate, gate_values), (_, up, up_values) = (MAKERS["gptq-act-order"](24, 64) for _ in range(2))
    joined = run(joining, tensors={"gate_proj": gate, "up_proj": up})["w1"]
    assert torch.equal(joined.dequantize(), torch.cat([gate_values, up_values], 1))
    w, new = torch.randn(2, 4, 32, 128)
    names = run(reloading, w=w, new_weights=new)
    assert torch.equal(names["same"].dequantize(), moiety.quantize(new[[3, 1, 2, 3]], "int4").dequantize())


def test_block_scales():
    swizzling, multiplying = examples("docs/block-scales.md")
    call = random_gemm("cpu", COUNTS, 40, 96)
    parts = formats.mxfp8_of_rows(call["x"])[1].split(COUNTS)
    assert torch.equal(
        run(swizzling, **call, counts=COUNTS)["tiled"], torch.cat([*map(formats.swizzled, parts)])
    )
    w = moiety.quantize(call["w"], "mxfp8")
    expected = oracle.grouped_gemm(formats.mxfp8_values(call["x"]), w.dequantize(), call["offsets"])
    assert_close(run(multiplying, **call | {"w": w})["y"], expected)


def test_training_a_layer():
    example, _, _, _ = examples("docs/training.md")
    call, logits = random_layer("cpu"), torch.randn(90, 6, requires_grad=True)
    dout = random_like(call["x"])
    names = run(example, **call, logits=logits.detach(), top_k=3, dout=dout)
    ids, weights = oracle.route(logits, 3)
    expected = expected_gradients(call | {"ids": ids, "weights": weights}, dout)
    for name, gradient in expected.items():
        assert_gradient_close(getattr(names["gradients"], name), gradient, name)
    assert_gradient_close(names["d_logits"], *torch.autograd.grad(weights, logits, expected["weights"]))


def test_gradient_buffers():
    _, example, _, _ = examples("docs/training.md")
    call = random_layer("cpu")
    dout = random_like(call["x"])
    names = run(
        example, **call | {name: call[name].detach().requires_grad_() for name in ("w1", "w2")}, dout=dout
    )
    for name in ("w1", "w2"):
        assert_gradient_close(names[f"{name}_grad"], expected_gradients(call, dout)[name], name)


def test_training_in_fp8():
    module, micro_batches, copies = examples("docs/fp8-training.md")
    call = random_layer("cpu")
    layer = run(module, hidden=136, intermediate=32, experts=4, top_k=2, x=call["x"])["layer"]
    before, optimizer = layer.w1.detach().clone(), torch.optim.SGD(layer.parameters(), 0.1)
    run(micro_batches, model=layer, micro_batches=call["x"].chunk(2), optimizer=optimizer)
    assert not layer.w1.equal(before)
    assert_is_the_layer(run(copies, **call))


def test_training_by_the_backward_gemms():
    _, _, plain, block_scaled = examples("docs/training.md")
    call = random_layer("cpu", torch.arange(3).repeat_interleave(torch.tensor(COUNTS))[:, None], 3)
    call["weights"] = torch.rand(sum(COUNTS), 1) + 0.5
    x, dy, offsets = call["x"], random_like(call["x"]), offsets_of(COUNTS, "cpu")
    names = run(plain, **call, offsets=offsets, p=call["weights"][:, 0], dy=dy)
    assert_layer_close(names["y"], oracle.fused_moe(**call))
    found = {"x": names["dx"], "w1": names["dw1"], "w2": names["dw2"], "weights": names["dp"][:, None]}
    for name, gradient in expected_gradients(call, dy).items():
        assert_gradient_close(found[name], gradient, name)

    rounded = (
        torch.cat([formats.mxfp8_values(part.T).T for part in a.split(COUNTS) if len(part)]) for a in (dy, x)
    )
    dw = run(block_scaled, dy=dy, x=x, offsets=offsets)["dw"]
    assert_close(dw.flatten(0, 1), backward_gemms.grouped_wgrad(*rounded, offsets).flatten(0, 1))


def layer_settings():
    """And the same, by the names that the page gives them."""
    settings = random_moe("cpu", experts=16, top_k=8, hidden=72, width=64)
    del settings["shared"]["gate"]
    s1, s2 = settings["shared"].values()
    names = {"gate": settings["router_weight"], "s1": s1, "s2": s2, "shared": moiety.SharedExpert(s1, s2)}
    return settings, settings | names | {"x": tokens_for(settings, 40)}


def test_the_layer_object_and_serving():
    building, serving, _, _ = examples("docs/layer.md")
    settings, given = layer_settings()
    names = run(building, **given)
    assert_layer_close(names["out"], oracle.moe(given["x"], **settings))
    assert_exact(run(serving, **names)["x"], names["out"])


def test_the_shards_of_a_layer_object(monkeypatch):
    _, _, sharding, slicing = examples("docs/layer.md")
    settings, given = layer_settings()
    x, reduced = given["x"], []
    monkeypatch.setattr(torch.distributed, "all_reduce", reduced.append)
    for rank in range(8):
        run(sharding, **given, rank=rank)
    assert_layer_close(sum(out.double() for out in reduced).to(x.dtype), oracle.moe(x, **settings))

    settings = with_biases(settings) | {"shared": None, "activation": "swiglu"}
    given |= settings | {"G": 16, "I": 64}
    parts = [
        run(slicing, **given, expert_parallel=(i, 2), tensor_parallel=(j, 2))["part"]
        for i in range(2)
        for j in range(2)
    ]
    assert_layer_close(sum(part(x).double() for part in parts).to(x.dtype), oracle.moe(x, **settings))


def test_autograd():
    example, _ = examples("docs/pytorch.md")
    settings = random_moe("cpu", experts=16, dtype=FP32)
    given = {
        "x": tokens_for(settings, 40),
        "router": settings["router_weight"],
        "w1": settings["w1"],
        "w2": settings["w2"],
    }
    leaves, wide = (
        {name: value.to(dtype, copy=True).requires_grad_() for name, value in given.items()}
        for dtype in (FP32, torch.float64)
    )
    run(example, **leaves)
    oracle.moe(
        wide["x"], 8, router_weight=wide["router"], w1=wide["w1"], w2=wide["w2"]
    ).square().mean().backward()
    for name, leaf in leaves.items():
        assert_gradient_close(leaf.grad, wide[name].grad, name, 1e-4)


def test_the_module():
    """It is made narrower, since the page's has 600 million parameters."""
    _, example = examples("docs/pytorch.md")
    narrow = example.replace("hidden=2048, intermediate=768", "hidden=72, intermediate=40")
    assert narrow != example
    names = run(narrow, x=torch.randn(2, 50, 72), task_loss=lambda out: out.float().square().mean())
    assert (names["out"].shape, names["out"].dtype) == ((2, 50, 72), torch.bfloat16)
    assert all(p.grad.isfinite().all() and p.grad.any() for p in names["layer"].parameters())


def test_tuning(monkeypatch, tmp_path):
    [example] = examples("docs/tuning.md")
    monkeypatch.chdir(tmp_path)
    settings, served = random_moe("cpu"), []
    x = tokens_for(settings, 40)
    try:
        run(
            example,
            model=make(settings),
            warm_up_batches=[x[:1], x],
            serve=lambda model: served.append(model(x)),
        )
    finally:
        moiety.forget_tuning()
    assert_layer_close(*served, oracle.moe(x, **settings))
