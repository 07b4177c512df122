"""The layer object. Most tests share the kernels of one BF16 layer with a gated shared expert."""

import copy
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import oracle, process
from support.arrays import FP16, FP32, place
from support.backends import every_device
from support.calls import random_ids, random_layer, random_moe, separated
from support.compare import assert_exact, assert_layer_close
from support.layers import FEW, HIDDEN, MANY, all_shards, guarded, make, tokens_for

import moiety


def check(settings, counts=(FEW, MANY)):
    layer = make(settings)
    for x in (tokens_for(settings, count) for count in counts):
        assert_layer_close(guarded(layer, x), oracle.moe(x, **settings))


@pytest.mark.per_card
@every_device
def test_from_hidden_states(backend):
    check(random_moe(backend.device), (0, 1, FEW, 64, 65, MANY, 700))


@every_device
def test_from_logits_or_from_ids_and_weights(backend):
    settings = random_moe(backend.device) | {"router_weight": None}
    layer = make(settings)
    for x in (tokens_for(settings, count) for count in (FEW, MANY)):
        logits = place(torch.randn(len(x), 6), FP16, backend.device, "column")
        assert_layer_close(guarded(layer, x, logits=logits), oracle.moe(x, logits=logits, **settings))
        given = {"ids": random_ids(len(x), 3, 8).long() - 1, "weights": torch.rand(len(x), 3)}
        given = {name: values.to(backend.device) for name, values in given.items()}
        assert_layer_close(guarded(layer, x, **given), oracle.moe(x, **given, **settings))


@every_device
def test_every_router_setting_reaches_the_router(backend):
    biases = {name: torch.randn(6).to(backend.device) / 4 for name in ("router_bias", "selection_bias")}
    router = {"score": "sqrt_softplus", "renormalize": False, "groups": 3, "top_groups": 2, "scale": 0.7}
    check(random_moe(backend.device) | biases | router)


@every_device
def test_with_a_plain_shared_expert_or_none(backend):
    settings = random_moe(backend.device)
    check(settings | {"shared": settings["shared"] | {"gate": None}})
    check(settings | {"shared": None})


@pytest.mark.parametrize(("hidden", "width", "shared_width"), [(141, 83, 5), (8, 0, 8), (8, 8, 0), (1, 1, 1)])
def test_odd_and_empty_widths(hidden, width, shared_width):
    check(random_moe("cpu", hidden=hidden, width=width, shared_width=shared_width, dtype=FP32))


def test_a_layer_with_no_hidden_width_gives_nothing():
    settings = random_moe("cpu", hidden=0)
    assert make(settings)(tokens_for(settings, 5)).shape == (5, 0)


@every_device
def test_separate_weights(backend):
    settings = random_moe(backend.device)
    check(settings | {name: separated(settings[name]) for name in ("w1", "w2")})


@every_device
def test_the_weight_on_the_input_and_each_experts_activation(backend):
    own = (torch.rand(6, 3) + torch.tensor([1, 0, 0.3])).to(backend.device)
    settings = random_moe(backend.device) | {"activation": oracle.Activation("swiglu", limit=2)}
    terms = {"weight_on_input": True, "expert_activation": own}
    check(settings | terms)
    for tokens in (FEW, MANY):
        call = random_layer(backend.device, random_ids(tokens, 3, 7)) | terms
        assert_layer_close(moiety.fused_moe(**call), oracle.fused_moe(**call))


@every_device
def test_out_may_be_x_also_in_chunks(backend):
    settings = random_moe(backend.device)
    whole = moiety.explain(make(settings), tokens_for(settings, 700)).workspace_bytes
    for tokens, cap in [(FEW, None), (MANY, None), (700, whole // 2), (699, whole // 7)]:
        layer, x = make(settings | {"max_workspace_bytes": cap}), tokens_for(settings, tokens)
        expected, plan = oracle.moe(x, **settings), moiety.explain(layer, x)
        assert plan.workspace_bytes <= (cap or whole)
        assert (plan.chunks > 1) == (cap is not None)
        assert_layer_close(guarded(layer, x), expected)
        assert layer(x, out=x) is x
        assert_layer_close(x, expected)


def test_given_routing_is_taken_in_chunks_too():
    settings = random_moe("cpu")
    layer, x = make(settings | {"max_workspace_bytes": 30_000}), tokens_for(settings, MANY)
    logits = torch.randn(MANY, 6)
    for routing in ({"logits": logits}, moiety.route(logits, 3)._asdict()):
        assert moiety.explain(layer, x, **routing).chunks > 2
        assert_layer_close(guarded(layer, x, **routing), oracle.moe(x, **routing, **settings))


def test_a_cap_that_is_too_small_names_the_least_that_serves():
    settings = random_moe("cpu")
    x = tokens_for(settings, 5)
    with pytest.raises(ValueError, match=r"max_workspace_bytes is 100; expected at least \d+") as refusal:
        make(settings | {"max_workspace_bytes": 100})(x)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    check(settings | {"max_workspace_bytes": least}, [5])
    with pytest.raises(ValueError, match=f"at least {least}"):
        make(settings | {"max_workspace_bytes": least - 1})(x)


@every_device
def test_nan_reaches_no_other_token(backend):
    settings = random_moe(backend.device)
    layer = make(settings)
    for x in (tokens_for(settings, count) for count in (FEW, MANY)):
        clean = layer(x)
        x[0, 5], x[2] = torch.nan, torch.inf
        out = layer(x)
        assert out[[0, 2]].isnan().all()
        out[[0, 2]] = clean[[0, 2]]
        assert_exact(out, clean)


@pytest.mark.per_card
@every_device
def test_bits_repeat_and_with_batch_invariance_ignore_the_batch(backend):
    settings = random_moe(backend.device, experts=16, top_k=8, hidden=512, width=512)
    x, layer = tokens_for(settings, 513), make(settings)
    runs = torch.stack([layer(x[:64]) for _ in range(100)])
    assert runs.eq(runs[0]).all()

    invariant = make(settings | {"batch_invariant": True})
    routing = moiety.route(torch.randn(513, 16).to(backend.device), 8)

    def experts(rows):
        arrays = x[rows], settings["w1"], settings["w2"], routing.ids[rows], routing.weights[rows]
        return moiety.fused_moe(*arrays, batch_invariant=True)

    assert_layer_close(invariant(x), oracle.moe(x, **settings))
    for run in (lambda rows: invariant(x[rows]), experts):
        whole = run(slice(None))
        for rows in (slice(1), slice(7), slice(64), slice(200), slice(500, 513)):
            assert_exact(run(rows), whole[rows])
    assert_exact(make(settings | {"batch_invariant": True, "max_workspace_bytes": 2**20})(x), invariant(x))


@every_device
def test_a_single_row_of_an_odd_width_is_batch_invariant_too(backend):
    """Alone it counts as aligned, which in a dense batch it is not."""
    settings = random_moe(backend.device, hidden=141)
    layer, x = make(settings | {"batch_invariant": True}), tokens_for(settings, 5).contiguous()
    assert_exact(layer(x[:1]), layer(x)[:1])


@every_device
def test_explain_lists_every_part_in_order(backend):
    settings = random_moe(backend.device)
    x = tokens_for(settings, 700)
    experts = ["up", "down", "combine"]
    shared = ["shared up", "shared down"] if backend.device == "cpu" else []
    plan = moiety.explain(make(settings | {"max_sms": 9}), x)
    assert plan.operation == "MoE"
    assert [kernel.step for kernel in plan.kernels] == ["router linear", "route and sort", *shared, *experts]
    assert all(kernel.blocks is None or kernel.blocks <= 9 for kernel in plan.kernels)
    plan = moiety.explain(make(settings | {"shared": None}), x, x[:, :6])
    assert [kernel.step for kernel in plan.kernels] == ["route and sort", *experts]


@every_device
def test_the_prepared_workspace_serves_every_call(backend):
    settings = random_moe(backend.device)
    layer, x = make(settings), tokens_for(settings, 150)
    bound = layer.prepare(len(x))
    needs = [moiety.explain(layer, x[:count]).workspace_bytes for count in range(len(x) + 1)]
    assert max(needs) == bound
    workspace = torch.empty(bound, dtype=torch.uint8, device=backend.device)
    assert_layer_close(layer(x, workspace=workspace), oracle.moe(x, **settings))
    with pytest.raises(ValueError, match=r"the workspace has 99 bytes; expected at least \d+"):
        layer(x, workspace=workspace[:99])


PREPARED = """
    import os, pathlib, torch, moiety
    def ones(*shape):
        return torch.ones(shape, dtype=torch.float16, device="cuda")
    def entries():
        return sorted(pathlib.Path(os.environ["MOIETY_CACHE_DIR"]).rglob("*"))

    shared = moiety.SharedExpert(ones(1024, 512), ones(512, 512), gate=ones(512))
    layer = moiety.MoE(ones(16, 512, 512), ones(16, 512, 256), 4, router_weight=ones(16, 512), shared=shared)
    workspace = torch.empty(layer.prepare(1100), dtype=torch.uint8, device="cuda")
    x = ones(1100, 512)
    ids, weights = moiety.route(x[:, :16], 4)
    prepared = entries()
    for count in range(1101):
        for routing in ({}, {"logits": x[:count, :16]}, {"ids": ids[:count], "weights": weights[:count]}):
            layer(x[:count], **routing, workspace=workspace)
    torch.cuda.synchronize()
    print(len(prepared) > 4, entries() == prepared)
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_nothing_compiles_after_prepare(tmp_path):
    """Every compilation leaves a file in the cache, which starts empty."""
    assert process.run(PREPARED, MOIETY_CACHE_DIR=tmp_path) == "True True"


TRAINED = """
    import os, pathlib, torch, moiety
    def ones(*shape):
        return torch.ones(shape, dtype=torch.float16, device="cuda").requires_grad_()
    def entries():
        return sorted(pathlib.Path(os.environ["MOIETY_CACHE_DIR"]).rglob("*"))

    w1, w2 = ones(8, 256, 128), ones(8, 128, 128)
    router = {"router_weight": ones(8, 128), "router_bias": ones(8)}
    shared = moiety.SharedExpert(ones(256, 128), ones(128, 128), gate=ones(128))
    buffers = {"w1_grad": torch.zeros_like(w1).float(), "w2_grad": torch.zeros_like(w2).float()}
    layers = [
        moiety.MoE(*experts, 2, **router, shared=shared, bias2=ones(8, 128), **options)
        for experts, options in (((w1, w2), {}), ((w1, w2), buffers), ((w1.detach(), w2.detach()), {}))
    ]
    layers[0].prepare(1500, backward=True)
    prepared = entries()
    for layer in layers:
        for count in (1, 37, 1500):
            for x in (ones(count, 128), ones(count, 128).detach()):
                layer(x).sum().backward()
    torch.cuda.synchronize()
    print(len(prepared) > 4, entries() == prepared)
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_no_training_step_compiles_after_prepare(tmp_path):
    assert process.run(TRAINED, MOIETY_CACHE_DIR=tmp_path) == "True True"


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_10000_replays_beside_a_busy_stream_all_match(tokens):
    """The graph itself takes the next batch, and so new routing, and counts the wrong values."""
    settings, batches, replays = random_moe("cuda"), 37, 10_000
    layer = make(settings)
    inputs = tokens_for(settings, batches * tokens).contiguous().view(batches, tokens, HIDDEN)
    expected = torch.stack([layer(x) for x in inputs])
    assert_layer_close(expected.flatten(0, 1), oracle.moe(inputs.flatten(0, 1), **settings))

    turn, wrong = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch = turn % batches
        wrong += layer(inputs.index_select(0, batch)[0]).ne(expected.index_select(0, batch)[0]).sum()
        turn += 1

    load, other = torch.randn(4096, 4096, dtype=FP16, device="cuda"), torch.cuda.Stream()
    product = load @ load
    torch.cuda.synchronize()
    for replay in range(replays):
        if replay % 4 == 0:
            with torch.cuda.stream(other):
                torch.mm(load, load, out=product)
        graph.replay()
    torch.cuda.synchronize()
    assert (turn.item(), wrong.item()) == (replays, 0)


@every_device
def test_threads_and_streams_share_one_layer(backend):
    settings = random_moe(backend.device)
    layer, batches = make(settings), [tokens_for(settings, count) for count in (FEW, FEW, MANY, 333)]
    expected = [oracle.moe(x, **settings).cpu() for x in batches]
    together = threading.Barrier(len(batches))

    def repeat(x):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if backend.device == "cuda" else nullcontext():
            return torch.cat([layer(x) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(len(batches)) as pool:
        for outs, right in zip(pool.map(repeat, batches), expected, strict=True):
            assert_layer_close(outs, right.repeat(20, 1))


def test_a_list_of_weights_is_taken_as_it_was():
    settings = random_moe("cpu")
    matrices, x = list(settings["w1"]), tokens_for(settings, FEW)
    layer = make(settings | {"w1": matrices})
    matrices.reverse()
    assert_exact(copy.copy(layer)(x), layer(x))


def test_copies_and_pickles_compute_the_same():
    settings = random_moe("cpu")
    layer, x = make(settings), tokens_for(settings, FEW)
    for other in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_exact(other(x), layer(x))


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_other_array_libraries(library):
    xp, settings = pytest.importorskip(library), random_moe("cpu", dtype=FP32)
    device = {"device": pytest.importorskip("jax").devices("cpu")[0]} if library == "jax.numpy" else {}

    def convert(tensor):
        return xp.asarray(tensor.contiguous().numpy(), **device)

    x = tokens_for(settings, FEW)
    outs = [shard(convert(x)) for shard in all_shards(make(settings).shard(place=convert), 2, 2)]
    assert type(outs[0]) is type(convert(x))
    assert_layer_close(torch.from_numpy(np.array(sum(outs))), oracle.moe(x, **settings))
