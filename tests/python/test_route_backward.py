"""The router's backward pass. One kernel serves every case."""

import numpy as np
import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, name_of, place
from support.backends import every_device
from support.compare import raises
from support.formats import same_bits
from support.gradients import assert_gradient_close, run_guarded

import moiety

every_score = pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
either_normalization = pytest.mark.parametrize("renormalize", [True, False])


def expected_gradient(d_weights, logits, ids, score="softmax", renormalize=True, scale=1.0):
    logits = logits.double().requires_grad_()
    every_id, best_first = oracle.route(logits, logits.shape[1], score, renormalize=False)
    scores = best_first.gather(1, every_id.argsort(1))
    live = (ids >= 0) & (ids < logits.shape[1])
    weights = scores.gather(1, ids.long() * live) * live
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return torch.autograd.grad((scale * weights * d_weights).sum(), logits)[0]


def gradient(d_weights, logits, ids, **settings):
    return run_guarded(
        moiety.route_backward, logits.device, d_weights=d_weights, logits=logits, ids=ids, **settings
    )


def check(logits, ids, d_weights=None, max_sms=None, **settings):
    d_weights = torch.randn(ids.shape).to(logits.device) if d_weights is None else d_weights
    actual = gradient(d_weights, logits, ids, max_sms=max_sms, **settings)
    assert actual.dtype == logits.dtype
    limit = torch.finfo(logits.dtype).eps / 2 + 2e-5
    assert_gradient_close(actual, expected_gradient(d_weights, logits, ids, **settings), limit=limit)
    assert same_bits(gradient(d_weights, logits, ids, **settings), actual)
    return actual


def random_logits(device, tokens=70, experts=40, dtype=FP32, order="row"):
    return place(2 * torch.randn(tokens, experts), dtype, device, order)


@pytest.mark.per_card
@every_device
@every_score
@either_normalization
@pytest.mark.parametrize(("experts", "top_k"), [(2, 2), (8, 2), (33, 5), (128, 8), (300, 33), (4096, 64)])
def test_against_autograd(backend, score, renormalize, experts, top_k):
    logits = random_logits(backend.device, experts=experts)
    settings = {"score": score, "renormalize": renormalize, "scale": 2.5}
    check(logits, moiety.route(logits, top_k, **settings).ids, **settings)


@every_device
@every_score
def test_a_bias_and_groups_matter_only_through_the_ids(backend, score):
    logits = random_logits(backend.device)
    choice = {"score": score, "bias": torch.randn(40).to(backend.device), "groups": 4, "top_groups": 2}
    d_weights = torch.randn(70, 4).to(backend.device)
    leaf = logits.double().requires_grad_()
    ids, weights = oracle.route(leaf, 4, **choice)
    [expected] = torch.autograd.grad((weights * d_weights).sum(), leaf)
    assert_gradient_close(gradient(d_weights, logits, ids, score=score), expected, limit=2e-5)


@every_device
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
def test_any_dtypes_and_strides(backend, dtype):
    logits = random_logits(backend.device, dtype=dtype, order="column")
    ids = moiety.route(logits, 4).ids.long().T.contiguous().T
    check(logits, ids, place(torch.randn(70, 4), dtype, backend.device, "odd"), max_sms=1)
    check(logits, ids, torch.ones((), device=backend.device).expand(70, 4), renormalize=False)


@every_device
@every_score
@either_normalization
def test_sentinel_ids_take_no_part_and_duplicates_count_twice(backend, score, renormalize):
    ids = torch.tensor([[0, -1, 3], [-1, 8, 2**40], [2, 2, 5]], device=backend.device)
    logits = random_logits(backend.device, 3, 8)
    d_weights = torch.randn(3, 3).to(backend.device)
    actual = check(logits, ids, d_weights, score=score, renormalize=renormalize)
    d_weights[1] = d_weights[0, 1] = torch.nan
    assert same_bits(gradient(d_weights, logits, ids, score=score, renormalize=renormalize), actual)


@every_device
@every_score
def test_a_single_renormalized_weight_is_constant(backend, score):
    logits = random_logits(backend.device)
    actual = gradient(torch.randn(70, 1).to(backend.device), logits, moiety.route(logits, 1).ids, score=score)
    assert actual.abs().max() < 1e-15


@every_device
@every_score
@either_normalization
def test_saturated_and_masked_logits_give_finite_gradients(backend, score, renormalize):
    rows = [[-200.0] * 4, [200.0] * 4, [200, -200, 0, 1], [1, 2, -torch.inf, -torch.inf], [-torch.inf] * 4]
    logits = torch.tensor(rows, device=backend.device)
    settings = {"score": score, "renormalize": renormalize}
    actual = gradient(torch.randn(5, 3).to(backend.device), logits, moiety.route(logits, 3).ids, **settings)
    assert actual.isfinite().all()
    assert not actual[3, 2:].any()


@every_device
@every_score
def test_nan_in_one_token_reaches_no_other(backend, score):
    logits, d_weights = random_logits(backend.device), torch.randn(70, 4).to(backend.device)
    ids = moiety.route(logits, 4).ids
    clean = gradient(d_weights, logits, ids, score=score)
    logits[0] = d_weights[1] = torch.nan
    assert same_bits(gradient(d_weights, logits, ids, score=score)[2:], clean[2:])


@every_device
def test_no_tokens(backend):
    logits = random_logits(backend.device, 0)
    ids, weights = moiety.route(logits, 4)
    assert gradient(weights, logits, ids).shape == (0, 40)


@pytest.mark.gpu
def test_in_a_graph():
    logits, d_weights = random_logits("cuda"), torch.randn(70, 4).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids, _ = moiety.route(logits, 4)
        actual = moiety.route_backward(d_weights, logits, ids)
    logits.copy_(random_logits("cuda"))
    graph.replay()
    assert_gradient_close(actual, expected_gradient(d_weights, logits, ids), limit=2e-5)


def test_numpy_arrays():
    logits, d_weights = random_logits("cpu"), torch.randn(70, 4)
    ids = moiety.route(logits, 4).ids
    actual = moiety.route_backward(d_weights.numpy(), logits.numpy(), ids.numpy())
    assert isinstance(actual, np.ndarray)
    assert same_bits(torch.from_numpy(actual), gradient(d_weights, logits, ids))


def test_bad_arguments_are_refused_by_name():
    logits = random_logits("cpu")
    ids, weights = moiety.route(logits, 4)
    for error, words, changes in [
        (ValueError, "d_weights has shape [70, 3]|[70, 4]", {"d_weights": weights[:, 1:]}),
        (ValueError, "ids has shape [69, 4]|[70, k]", {"ids": ids[1:]}),
        (ValueError, "ids has shape [70, 0]|expected a top-k from 1", {"ids": ids[:, :0]}),
        (ValueError, "logits has shape [70, 3]|expected a top-k from 1", {"logits": logits[:, :3]}),
        (TypeError, "ids|float32", {"ids": weights}),
        (ValueError, "score is 'tanh'", {"score": "tanh"}),
        (ValueError, "scale is inf", {"scale": float("inf")}),
    ]:
        with raises(error, f"route_backward|{words}"):
            moiety.route_backward(**{"d_weights": weights, "logits": logits, "ids": ids} | changes)
