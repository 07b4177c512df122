"""Weights with an act-order: sorted by group on a GPU, where rows meet them in that order."""

import pickle
from pathlib import Path

import pytest
import torch
from support import lora, oracle
from support.arrays import BF16, FP16, FP32, integers, offsets_of, place
from support.backends import Backend, every_device, families, first_of_each_family, on, tactics_of
from support.calls import BAD_OFFSETS, random_ids, random_moe
from support.card import CARD, half
from support.compare import assert_exact, assert_layer_close, raises
from support.formats import E4M3, blocks_in, same_bits
from support.gradients import check_gradients
from support.layers import all_shards, guarded, make

import moiety
from moiety import QuantizedWeights

FAMILIES = first_of_each_family([each for each in tactics_of("cuda", "packed") if each.family != "simt"])
SMALL_BATCH = Backend("cuda", "small_batch", "mma")
needs_sm80 = pytest.mark.skipif(CARD is None or CARD.architecture < 80, reason="needs SM80")
both_kinds = pytest.mark.parametrize("even", [True, False], ids=["even", "uneven"])


def random_groups(experts, k, even=True, size=32):
    """Uneven ones leave the second group empty."""
    if even:
        return torch.rand(experts, k).argsort(1) // size
    groups = torch.randint(blocks_in(k, size), (experts, k))
    return groups.where(groups != 1, 0)


def weights(n, groups, device, size=32, bits=4):
    """And their values: small integers times powers of two, so that sums of integers are exact."""
    experts, k = groups.shape
    shape = (experts, n, blocks_in(k, size))
    codes, zeros = integers(experts, n, k, bound=7).to(torch.int8), integers(*shape).to(torch.int8)
    scales = torch.exp2(torch.randint(-8, -5, shape).float())
    own = groups[:, None].expand(experts, n, k)
    w = QuantizedWeights.from_compressed_tensors(
        codes.to(device),
        scales.to(device, BF16),
        weight_zero_point=zeros.to(device),
        weight_g_idx=groups.to(device),
        bits=bits,
    )
    return w, ((codes - zeros.gather(2, own)) * scales.gather(2, own)).to(device)


def expert_weights(experts, hidden, width, even=True, rows_per_column=2):
    """Both projections, and their values."""
    (w1, values1), (w2, values2) = (
        weights(n, random_groups(experts, k, even), "cuda")
        for n, k in ((rows_per_column * width, hidden), (hidden, width))
    )
    return {"w1": w1, "w2": w2}, {"w1": values1, "w2": values2}


def rows_and_routing(tokens, top_k=3, hidden=328):
    """For six experts. Some slots name a seventh, and are skipped."""
    return {
        "x": place(torch.randn(tokens, hidden), half("cuda"), "cuda"),
        "ids": random_ids(tokens, top_k, 7).cuda(),
        "weights": torch.rand(tokens, top_k).cuda(),
    }


def steps_of(operation, *args, **call):
    return [kernel.step for kernel in moiety.explain(operation, *args, **call).kernels]


def arrays_of(w):
    return {name: array.cpu().view(torch.uint8) for name, array in w.tensors().items()}


def assert_same_weights(one, other):
    assert one.layout == other.layout
    torch.testing.assert_close(arrays_of(one), arrays_of(other), rtol=0, atol=0)


@both_kinds
@every_device
def test_moving_cutting_and_joining_change_no_bit(backend, even):
    """Not even of an empty group's scales."""
    on_host, values = weights(20, random_groups(3, 300, even), "cpu")
    w = on_host.to(backend.device)
    assert ("order" in w.tensors()) == (backend.device == "cuda")
    assert same_bits(w.dequantize(), values)
    assert_same_weights(w.cpu(), on_host)
    assert_same_weights(pickle.loads(pickle.dumps(w)), w)
    for cut in [([2, 0], slice(3, 17)), (slice(None), [5, 1, 2], slice(70, 201))]:
        assert_same_weights(w[cut].cpu(), on_host[cut])
        assert same_bits(w[cut].dequantize(), values[cut[0]][(slice(None), *cut[1:])])
    assert_same_weights(QuantizedWeights.concatenate([w[:1], w[1:]]), w)
    assert_same_weights(QuantizedWeights.concatenate([w[:, :7], w[:, 7:]], 1), w)


@every_device
def test_a_layout_holds_any_order_of_its_kind(backend):
    even, uneven = (
        [weights(8, random_groups(2, 256, kind), backend.device) for _ in range(2)] for kind in (1, 0)
    )
    for (w, _), (source, values) in (even, uneven, (uneven[0], even[1])):
        before = [array.data_ptr() for array in w.tensors().values()]
        assert same_bits(w.copy_(source).dequantize(), values)
        assert [array.data_ptr() for array in w.tensors().values()] == before
    assert even[0][0].layout == even[1][0].layout != uneven[0][0].layout == uneven[1][0].layout
    with raises(ValueError, "the source has uneven groups|groups of 32"):
        even[0][0].copy_(uneven[1][0])

    w, values = uneven[1]
    for array in w.tensors().values():
        array[0] = array[1]
    assert same_bits(w.dequantize(), values[[1, 1]])


@pytest.mark.gpu
def test_rows_longer_than_a_window_are_dequantized():
    w, values = weights(11, random_groups(2, 8203, size=128), "cuda", size=128)
    for dtype in (FP32, BF16):
        assert torch.equal(w.dequantize(dtype).float(), values)


@pytest.mark.gpu
def test_uneven_groups_that_the_caller_wrote_are_not_packed_as_even_ones():
    w, _ = weights(8, random_groups(2, 256), "cpu")
    w.tensors()["groups"][1, 0, :40] = 0
    with raises(ValueError, "'groups' has uneven groups|32 columns in each"):
        w.to("cuda")


def test_a_file_keeps_the_layout_and_an_older_one_gains_it(tmp_path):
    pytest.importorskip("safetensors")
    from safetensors import safe_open
    from safetensors.torch import save_file

    groups, path = random_groups(2, 256), tmp_path / "w"
    w = QuantizedWeights.concatenate([weights(8, groups, "cpu")[0] for _ in range(2)], 1)
    for saved in (w[:, :, :128], w):
        saved.save(path)
        assert_same_weights(QuantizedWeights.load(path), saved)

    with safe_open(path, "pt") as file:
        older = file.metadata() | {"block_columns": "all", "group_rows": "8"}
    save_file(w.tensors() | {"groups": w.tensors()["groups"].repeat(1, 2, 1)}, tmp_path / "older", older)
    assert_same_weights(QuantizedWeights.load(tmp_path / "older"), w)
    released = QuantizedWeights.load(Path(__file__).with_name("weights") / "gptq-act-order-1.safetensors")
    assert "block_columns=32" in released.layout.text


@pytest.mark.per_card
@pytest.mark.parametrize(("even", "size", "bits"), [(True, 128, 4), (True, 32, 8), (False, 32, 4)])
@on(FAMILIES)
def test_a_gemm_is_exact(backend, even, size, bits):
    """The groups fill more than one window of the pass, and K ends inside a vector."""
    counts = [70, 0, *torch.randint(3, (33,)).tolist()]
    w, values = weights(24, random_groups(len(counts), 300, even, size), "cuda", size, bits)
    offsets = offsets_of(counts, "cuda")
    for order in ("row", "odd", "column"):
        x = place(integers(sum(counts) + 3, 300), half("cuda"), "cuda", order)
        x[-3:] = torch.nan
        out = backend.grouped_gemm(x=x, w=w, offsets=offsets, out_dtype=FP32)
        assert_exact(out, oracle.grouped_gemm(x, values, offsets), offsets)


@pytest.mark.gpu
def test_rows_of_every_dtype_and_bad_offsets():
    w, values = weights(24, random_groups(4, 288), "cuda")
    x = integers(150, 288).float().cuda()
    for dtype, given, meant in [
        (FP32, *BAD_OFFSETS["negative"]),
        (FP16, *BAD_OFFSETS["decreasing"]),
        (E4M3, *BAD_OFFSETS["oversized"]),
    ]:
        call = {"x": x.to(dtype), "w": w, "offsets": torch.tensor(given).cuda()}
        if dtype != E4M3 or CARD.architecture >= 80:
            assert (families(moiety.grouped_gemm, **call) == {"simt"}) == (dtype == FP32)
        out = moiety.grouped_gemm(**call, out_dtype=FP32)
        assert_exact(out, oracle.grouped_gemm(x, values, torch.tensor(meant)))


@pytest.mark.per_card
@both_kinds
@on(FAMILIES)
def test_a_layer(backend, even):
    coded, values = expert_weights(6, 328, 200, even)
    for tokens, top_k, options in [(70, 3, {}), (5, 35, {"max_sms": 1, "weight_on_input": True})]:
        call = rows_and_routing(tokens, top_k)
        expected = oracle.fused_moe(**call, **values, weight_on_input="weight_on_input" in options)
        assert_layer_close(backend.fused_moe(**call, **coded, **options), expected)
    steps = steps_of(moiety.fused_moe, **call, **coded, tactic=backend.tactic)
    assert steps == ["sort", "order", "up", "order activations", "down", "combine"]


@pytest.mark.gpu
@needs_sm80
@pytest.mark.per_card
@both_kinds
def test_a_small_batch_takes_no_pass(even):
    """On one SM a warp has more pieces than lanes."""
    for activation, rows_per_column in (("swiglu", 2), ("gelu", 1)):
        coded, values = expert_weights(6, 1064, 200, even, rows_per_column)
        for tokens, cap in ((1, None), (2, 1), (8, None)):
            call = rows_and_routing(tokens, hidden=1064) | {"activation": activation}
            call["ids"][0, 0] = 2
            out = SMALL_BATCH.fused_moe(**call, **coded, max_sms=cap)
            assert_layer_close(out, oracle.fused_moe(**call, **values))
    assert steps_of(moiety.fused_moe, **call, **coded, tactic="small_batch") == ["up", "down"]


@pytest.mark.gpu
@needs_sm80
def test_an_order_of_any_bytes_is_read_within_bounds():
    """As an engine's dummy weights hold."""
    coded, _ = expert_weights(6, 328, 200)
    for w in coded.values():
        w.tensors()["order"].random_(-(2**15), 2**15)
        assert w.clone().dequantize().isfinite().all()
    assert Backend("cuda").fused_moe(**rows_and_routing(20), **coded).isfinite().all()
    SMALL_BATCH.fused_moe(**rows_and_routing(2), **coded)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["w1", "w2"])
def test_one_projection_with_an_order(name):
    coded, values = expert_weights(6, 328, 200)
    mixed = {key: moiety.quantize(w.to(half("cuda")), "int4") for key, w in values.items()} | {
        name: coded[name]
    }
    for tokens in (2, 40):
        call = rows_and_routing(tokens)
        expected = oracle.fused_moe(**call, **{key: w.dequantize() for key, w in mixed.items()})
        assert_layer_close(Backend("cuda").fused_moe(**call, **mixed), expected)


@pytest.mark.gpu
@both_kinds
def test_a_batch_invariant_layer(even):
    call = rows_and_routing(70) | expert_weights(6, 328, 200, even)[0]
    few = call | {name: call[name][:2] for name in ("x", "ids", "weights")}
    outs = [moiety.fused_moe(**each, batch_invariant=True) for each in (few, call)]
    assert_exact(outs[0], outs[1][:2])


@pytest.mark.gpu
def test_a_gate_and_an_up_reach_the_tensor_cores_if_they_share_their_order():
    groups, call = (
        random_groups(3, 136),
        {"x": integers(30, 136).to("cuda", FP16), "offsets": offsets_of([9, 1, 20], "cuda")},
    )
    for other, family_is_simt in ((groups, False), (random_groups(3, 136), True)):
        parts, values = zip(weights(16, groups, "cuda"), weights(16, other, "cuda"), strict=True)
        w = QuantizedWeights.concatenate(parts, 1)
        assert (families(moiety.grouped_gemm, **call, w=w) == {"simt"}) == family_is_simt
        out = moiety.grouped_gemm(**call, w=w, out_dtype=FP32)
        assert_exact(out, oracle.grouped_gemm(**call, w=torch.cat(values, 1)))


def block(routed=True, shared=True, even=True):
    """The settings of a layer object, with act-orders where they are asked for; and their values."""
    settings = random_moe("cuda", hidden=136, width=96, shared_width=160)
    own = expert_weights(6, 136, 96, even) if routed else ({}, {})
    coded, values = expert_weights(1, 136, 160, even) if shared else ({}, {})
    values = {name: w[0] for name, w in values.items()}
    return (
        settings | own[0] | {"shared": settings["shared"] | coded, "dtype": half("cuda")},
        settings | own[1] | {"shared": settings["shared"] | values},
    )


@pytest.mark.gpu
@pytest.mark.per_card
@pytest.mark.parametrize(
    ("routed", "shared", "even"),
    [(True, True, True), (True, True, False), (True, False, True), (False, True, False)],
)
def test_a_block_with_a_shared_expert(routed, shared, even):
    coded, values = block(routed, shared, even)
    layer = make(coded)
    for tokens in (1, 3, 40):
        x = rows_and_routing(tokens, hidden=136)["x"]
        assert_layer_close(guarded(layer, x), oracle.moe(x, **values))
    kernels = moiety.explain(layer, x).kernels
    assert "simt" not in {kernel.family for kernel in kernels if kernel.step.endswith(("up", "down"))}
    assert ("shared up" in steps_of(layer, x)) == (routed != shared)


@pytest.mark.gpu
def test_a_shared_expert_with_more_padding():
    """It has the routed experts' form, but more steps of K."""
    coded, values = block(even=False)
    w1, dense = weights(320, random_groups(1, 136, False, 8), "cuda", 8)
    x = rows_and_routing(2, hidden=136)["x"]
    out = guarded(make(coded | {"shared": coded["shared"] | {"w1": w1}}), x)
    assert_layer_close(out, oracle.moe(x, **values | {"shared": values["shared"] | {"w1": dense[0]}}))


@pytest.mark.gpu
def test_tensor_parallel_shards_stay_on_the_tensor_cores():
    coded, values = block()
    shards, x = all_shards(make(coded), 1, 2), rows_and_routing(40, hidden=136)["x"]
    for shard in shards:
        assert {"order", "order activations"} <= set(steps_of(shard, x))
    assert_layer_close(sum(guarded(shard, x, FP32) for shard in shards).to(x.dtype), oracle.moe(x, **values))


@pytest.mark.gpu
@pytest.mark.per_card
@both_kinds
def test_rows_that_are_already_grouped(even):
    coded, values = expert_weights(4, 328, 200, even)
    counts = torch.tensor([3, 0, 37, 16])
    x = torch.randn(4, 37, 328).masked_fill((torch.arange(37) >= counts[:, None])[..., None], torch.nan)
    call = {"x": x.to("cuda", half("cuda")), "counts": counts.cuda()}
    assert "simt" not in families(moiety.batched_moe, **call, **coded)
    out = moiety.batched_moe(**call, **coded)
    assert_layer_close(out.flatten(0, 1), oracle.batched_moe(**call, **values).flatten(0, 1))


@pytest.mark.gpu
@both_kinds
def test_gradients(even):
    coded, values = expert_weights(6, 328, 200, even)
    check_gradients(Backend("cuda"), rows_and_routing(70) | coded, values=values)


@pytest.mark.gpu
def test_adapters_read_the_columns_as_they_come():
    coded, values = expert_weights(4, 128, 64, even=False)
    for tokens in (2, 45):
        call = lora.layer_call("cuda", tokens=tokens)
        merged = {
            f"w{i}": values[f"w{i}"].double() + part.scale * part.b.double() @ part.a.double()
            for i, part in ((1, call["lora1"]), (2, call["lora2"]))
        }
        expected = oracle.fused_moe(**{name: call[name] for name in ("x", "ids", "weights")}, **merged)
        assert_layer_close(moiety.fused_moe(**call | coded), expected)
