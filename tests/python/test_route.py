"""The router. On a GPU only the number of experts, rounded up to a power of two, makes another kernel."""

import math
import re

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, name_of, place
from support.backends import every_device, keep_busy

import moiety

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
INF, NAN = math.inf, math.nan


def route(backend, logits, top_k, bias=None, **settings):
    """From the host and back, with poison around the logits."""
    logits = place(torch.as_tensor(logits), getattr(logits, "dtype", FP32), backend.device)
    bias = None if bias is None else torch.as_tensor(bias).to(backend.device)
    ids, weights = moiety.route(logits, top_k, bias=bias, **settings)
    assert (ids.dtype, weights.dtype) == (torch.int32, FP32)
    return ids.cpu(), weights.cpu()


def assert_routes_as_the_oracle(actual, logits, top_k, bias=None, **settings):
    """Biased scores are sums in FP32, so the few tokens whose choice is closer than that are left out."""
    ids, weights = oracle.route(logits, top_k, bias=bias, **settings)
    clear = torch.ones(len(logits), dtype=torch.bool)
    if bias is not None:
        for noise in 1e-6 * torch.randn(3, len(bias), dtype=torch.float64):
            for nudged in (bias + noise, bias - noise):
                clear &= oracle.route(logits, top_k, bias=nudged, **settings)[0].eq(ids).all(1)
        assert clear.sum() >= 0.7 * len(clear)
    assert actual[0].cpu()[clear].tolist() == ids[clear].tolist()
    torch.testing.assert_close(
        actual[1].cpu()[clear].double(), weights[clear], rtol=1e-5, atol=0, equal_nan=True
    )


@pytest.mark.per_card
@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"),
    [
        (1, 1, 1, 1),
        (8, 2, 1, 1),
        (30, 30, 3, 3),
        (30, 4, 30, 5),
        (160, 6, 8, 3),
        (255, 33, 17, 4),
        (256, 8, 8, 4),
        (252, 7, 126, 9),
        (256, 64, 2, 1),
        (4096, 64, 1, 1),
        (4095, 9, 45, 2),
    ],
)
@every_device
def test_every_score_and_size(backend, experts, top_k, groups, top_groups):
    logits = 2 * torch.randn(37, experts)
    for score in SCORES:
        for bias in (None, 0.3 * torch.randn(experts) - 1):  # an excluded expert must lose to a negative sum
            for scaling in ({}, {"renormalize": False, "scale": 2.5}):
                call = {"score": score, "bias": bias, "groups": groups, "top_groups": top_groups} | scaling
                assert_routes_as_the_oracle(route(backend, logits, top_k, **call), logits, top_k, **call)


@pytest.mark.parametrize("bias_dtype", [BF16, FP16, FP32], ids=name_of)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
@every_device
def test_any_dtypes_and_strides(backend, dtype, bias_dtype):
    logits, bias = torch.randn(21, 200).to(dtype), torch.randn(200).to(bias_dtype)
    for order in ("column", "odd"):
        placed = place(logits, dtype, backend.device, order)
        spaced = place(bias[:, None], bias_dtype, backend.device)[:, 0]
        assert_routes_as_the_oracle(moiety.route(placed, 6), logits, 6)
        actual = moiety.route(placed, 6, score="sigmoid", bias=spaced)
        assert_routes_as_the_oracle(actual, logits, 6, score="sigmoid", bias=bias)
    repeated = logits[:1].to(backend.device).expand(5, -1)
    assert_routes_as_the_oracle(moiety.route(repeated, 6), repeated.cpu(), 6)


@pytest.mark.per_card
@every_device
def test_ties_go_to_the_lower_id(backend):
    logits = torch.randint(-1, 2, (50, 256)) * torch.randn(50, 256).sign()  # with both zeros
    logits[25:].clamp_(max=0)
    for settings in ({}, {"groups": 8, "top_groups": 3}, {"groups": 128, "top_groups": 32}):
        assert_routes_as_the_oracle(route(backend, logits, 64, **settings), logits, 64, **settings)
    ids, _ = route(backend, torch.zeros(1, 256), 5, torch.ones(256), score="sigmoid", groups=64, top_groups=2)
    assert ids.tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("score", SCORES)
@every_device
def test_saturated_scores_make_no_ties(backend, score):
    ids, _ = route(backend, [[-400.0, -300, 40, 500, -200, 30]], 6, score=score)
    assert ids.tolist() == [[3, 2, 5, 4, 1, 0]]


@pytest.mark.per_card
@pytest.mark.parametrize("score", SCORES)
@every_device
def test_ids_are_distinct_and_valid_whatever_the_logits_hold(backend, score):
    logits = torch.randn(24, 250)
    logits[1:4] = torch.tensor([NAN, -INF, INF])[:, None]
    logits[4:] = torch.tensor([NAN, -NAN, -INF, INF, 0, 3e38, -3e38])[torch.randint(7, (20, 250))]
    for bias in (None, torch.randn(250), logits[-1]):
        for groups in ({}, {"groups": 25, "top_groups": 1}, {"groups": 125, "top_groups": 4}):
            ids, weights = route(backend, logits, 8, bias, score=score, **groups)
            assert all(len(set(row) & set(range(250))) == 8 for row in ids.tolist())
            alone = route(backend, logits[:1], 8, bias, score=score, **groups)
            assert torch.equal(ids[:1], alone[0]) and torch.equal(weights[:1], alone[1])


@every_device
def test_nan_ranks_below_every_number_and_takes_no_share(backend):
    logits = [[NAN, -INF, 0.0, -NAN, 0], [INF, 1, INF, NAN, -INF], [-INF] * 5, [NAN] * 5]
    ids, weights = route(backend, logits, 4, renormalize=False)
    assert ids.tolist() == [[2, 4, 1, 0], [0, 2, 1, 4], [0, 1, 2, 3], [0, 1, 2, 3]]
    expected = torch.tensor([[0.5, 0.5, 0, NAN], [0.5, 0.5, 0, 0], [0.2] * 4, [NAN] * 4])
    torch.testing.assert_close(weights, expected, equal_nan=True)


@every_device
def test_renormalising_scores_that_underflow_gives_zeros(backend):
    ids, weights = route(backend, torch.full((1, 8), -200.0), 2, [1, 0.5, 0, 0, 0, 0, 0, 0], score="sigmoid")
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [[0, 0]])


@every_device
def test_the_bias_is_read_after_the_kernel_that_writes_it(backend):
    """Moiety's own kernels let their successor start at once, so `combine` writes the bias."""
    logits, one_hot = torch.zeros(1, 256, device=backend.device), torch.eye(256, device=backend.device)
    rows = torch.arange(1000, device=backend.device).remainder(256)[:, None, None].expand(-1, 1, 64)
    weights, bias = torch.ones(1, 64, device=backend.device), torch.zeros(1, 256, device=backend.device)

    def step(row):
        return moiety.route(logits, 1, bias=moiety.combine(one_hot, row, weights, out=bias)[0]).ids

    step(rows[1])
    if backend.device == "cuda":
        keep_busy()  # so that the launches queue up, back to back
    assert torch.cat([step(row) for row in rows]).flatten().tolist() == [i % 256 for i in range(1000)]


@every_device
def test_a_tokens_bits_depend_on_neither_its_batch_nor_the_cap(backend):
    logits, settings = torch.randn(513, 256), {"bias": torch.randn(256), "groups": 8, "top_groups": 4}
    whole = route(backend, logits, 8, **settings)
    for tokens, cap in [(0, None), (1, None), (7, None), (513, 1), (513, 5)]:
        part = route(backend, logits[:tokens], 8, **settings, max_sms=cap)
        assert torch.equal(part[0], whole[0][:tokens]) and torch.equal(part[1], whole[1][:tokens])
    [kernel] = moiety.explain(moiety.route, logits.to(backend.device), 8, max_sms=5).kernels
    assert (kernel.step, kernel.blocks) == ("route", 5 if backend.device == "cuda" else None)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"top_k": 13}, ValueError, "top_k is 13|12 experts"),
        ({"top_k": 0}, ValueError, "top_k is 0|1 to 64"),
        ({"top_k": 65, "logits": torch.zeros(1, 128)}, ValueError, "top_k is 65|1 to 64"),
        ({"top_k": 2.0}, TypeError, "top_k|integer|float"),
        ({"groups": 5}, ValueError, "groups is 5|divisor|12"),
        ({"groups": 0}, ValueError, "groups|positive|0"),
        ({"groups": 4, "top_groups": 5}, ValueError, "top_groups is 5|1 to 4"),
        ({"top_groups": -1}, ValueError, "top_groups|positive|-1"),
        ({"groups": 6, "top_groups": 2, "top_k": 5}, ValueError, "top_k is 5|top_groups is 2|at most 4"),
        ({"scale": INF}, ValueError, "scale is inf|finite"),
        ({"scale": NAN}, ValueError, "scale is nan|finite"),
        ({"scale": "2"}, TypeError, "scale|number|str"),
        ({"score": "tanh"}, ValueError, "score is 'tanh'|softmax, sigmoid or sqrt_softplus"),
        ({"bias": torch.zeros(11)}, ValueError, "bias|[11]|expected [12]"),
        ({"bias": torch.zeros(12, dtype=torch.int32)}, TypeError, "bias|int32|float32"),
        ({"logits": torch.zeros(12)}, ValueError, "logits|[12]|expected [T, E]"),
        ({"logits": torch.zeros(3, 0)}, ValueError, "top_k is 2|0 experts"),
        ({"logits": torch.zeros(1, 4097)}, ValueError, "4097 experts|4096"),
        ({"logits": torch.zeros(3, 12, dtype=torch.float64)}, TypeError, "logits|float64"),
    ],
)
def test_impossible_settings_are_refused(change, error, words):
    with pytest.raises(error, match="route: .*" + ".*".join(map(re.escape, words.split("|")))):
        moiety.route(**{"logits": torch.zeros(3, 12), "top_k": 2} | change)
