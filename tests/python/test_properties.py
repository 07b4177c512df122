"""Seeded random cases of each operation, against float64. `--cases` sets their number on each device.

A test is one recipe, which fixes its kernels; hypothesis draws the rest. Both devices get the same cases. The
oracle runs on the host, so that the workers which share a GPU seldom wait for it.
"""

import math

import hypothesis
import pytest
import torch
from support import backward_gemms, oracle
from support.arrays import FP32, Guarded, integers, place, powers_of_two
from support.backends import every_device
from support.card import CARD
from support.cases import grouped_cases, routed_cases
from support.compare import FP32_ERROR, assert_close, assert_exact, assert_layer_close
from support.forcing import explained, family_of, run_forced
from support.formats import E4M3
from support.gradients import assert_gradient_close, expected_gradients
from support.operands import Operands, few_signs, normal
from support.recipes import RECIPES

import moiety


def recipes_for(operation):
    return pytest.mark.parametrize(
        "recipe",
        [pytest.param(r, id=f"{index}-{r}") for index, r in enumerate(RECIPES) if r.operation == operation],
    )


@pytest.fixture
def for_all(request, backend, recipe):
    """Runs `check(operands, rows)` on the recipe's share of the cases."""

    def run(cases, check):
        @hypothesis.seed(RECIPES.index(recipe))
        @hypothesis.settings(
            max_examples=math.ceil(request.config.getoption("cases") / len(RECIPES)),
            database=None,
            deadline=None,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
        )
        @hypothesis.given(cases(recipe))
        def holds(drawn):
            hypothesis.note(repr(recipe))
            case, rows = drawn
            check(Operands(backend.device, recipe, case), rows)

        holds()

    return run


def run(operands, operation, **changes):
    return run_forced(operands.device, operands.recipe, operation, operands.call | operands.options | changes)


def guarded_out(operands, *shape):
    return Guarded(shape, operands.recipe.out_dtype, operands.device, operands.recipe.out_order)


def fp8_options(recipe, *scales):
    """Static scales of 1 leave small integers as they are. The small-batch kernel takes none."""
    options = (
        dict.fromkeys(scales, 1) if recipe.fp8 and recipe.exact and recipe.family != "small_batch" else {}
    )
    return options | {"fast_accumulation": "fast_accumulation" in recipe.options}


def check_gemm(operands, groups):
    recipe, case, rows = operands.recipe, operands.case, sum(groups.counts) + groups.tail
    n = case.width * oracle.rows_per_column(recipe.kind)
    operands.options |= fp8_options(recipe, "x_scale")
    if "fp8_x" in recipe.options:
        scales = powers_of_two(rows).abs() / (1 if recipe.exact else 4)
        operands.add_grouped("x", integers(rows, case.depth, bound=4).float(), groups, E4M3, None)
        operands.values["x"] *= scales[:, None]
        operands.options["x_scale"] = scales.to(operands.device)
    else:
        operands.add_grouped("x", operands.rows(rows), groups, recipe.dtype, recipe.x_order)
    operands.add_weights("w", n, case.depth)
    operands.add_offsets(groups)
    operands.add("activation", case.activation)
    operands.add_term("bias", operands.random(case.experts, n), "row")
    operands.add_term("row_bias", operands.random(rows, n), recipe.w_order)
    operands.add_term("alpha", powers_of_two(case.experts))
    operands.add_term("row_scale", powers_of_two(rows))

    expected, out = oracle.grouped_gemm(**operands.values), guarded_out(operands, rows, case.width)
    accumulate, saves = (name in recipe.options for name in ("accumulate", "preactivation"))
    if accumulate:
        onto = operands.random(rows, case.width)
        out.array.copy_(onto)
        expected += onto
    results = run(
        operands, moiety.grouped_gemm, out=out.array, accumulate=accumulate, return_preactivation=saves
    )
    out.assert_intact("out")
    compare, offsets = assert_exact if recipe.exact else assert_close, operands.values["offsets"]
    compare(out.array.cpu(), expected, offsets)
    if saves:
        sums = oracle.grouped_gemm(**operands.values | {"activation": None, "row_scale": None})
        compare(results[1].cpu(), sums, offsets)


@recipes_for("gemm")
@every_device
def test_grouped_gemm(for_all):
    for_all(grouped_cases, check_gemm)


def tokens_of(operands, tokens):
    return {name: operands.call[name][tokens] for name in ("x", "ids", "weights")}


def rounds_activations_to_fp8(operands):
    recipe = operands.recipe
    on_fp8_card = operands.device == "cuda" and CARD.has_fp8
    return on_fp8_card and recipe.fp8 and recipe.dtype != FP32 and family_of(recipe) != "small_batch"


def check_layer(operands, routing):
    recipe = operands.recipe
    operands.add_layer(routing)
    operands.options |= fp8_options(recipe, "x_scale", "hidden_scale")
    out = guarded_out(operands, routing.tokens, operands.case.depth)

    def batch(first, count):
        tokens = slice(first, first + count)
        return tokens_of(operands, tokens) | {"out": out.array[tokens]}

    if recipe.family == "small_batch":
        for first in range(0, routing.tokens, routing.part):
            run(operands, moiety.fused_moe, **batch(first, routing.part))
    else:
        if routing.part:
            chunk = operands.call | operands.options | batch(0, routing.part)
            _, plan = explained(operands.device, recipe, moiety.fused_moe, chunk)
            operands.options["max_workspace_bytes"] = plan.workspace_bytes or None
        run(operands, moiety.fused_moe, out=out.array)
    out.assert_intact("out")

    actual, expected = out.array.cpu(), oracle.fused_moe(**operands.values)
    if recipe.exact:
        assert_exact(actual, expected)
    elif rounds_activations_to_fp8(operands):
        assert (actual - expected).norm() <= 0.027 * 5**0.5 * expected.norm()  # as in test_fp8_kernels.py
        assert not actual[expected.eq(0).all(1)].any()
    else:
        coarser = max(recipe.dtype, recipe.out_dtype, key=lambda dtype: torch.finfo(dtype).eps)
        assert_layer_close(actual.to(coarser), expected)


@recipes_for("layer")
@every_device
def test_fused_moe(for_all):
    for_all(routed_cases, check_layer)


def check_dglu(operands, groups):
    recipe, case, rows = operands.recipe, operands.case, sum(groups.counts) + groups.tail
    shape = rows, case.width * oracle.rows_per_column(recipe.kind)
    z = integers(*shape, bound=3).float() if recipe.exact else normal(*shape)
    operands.add_grouped("dy", operands.random(rows, case.depth), groups, recipe.dtype, recipe.x_order)
    operands.add_weights("w", case.depth, case.width, signs=4 * recipe.exact, depth=case.depth)
    operands.add_offsets(groups)
    operands.add_grouped("preactivation", z, groups, recipe.out_dtype, recipe.out_order)
    operands.add("activation", case.activation)
    operands.add_term("alpha", powers_of_two(case.experts))
    operands.add_term("beta", powers_of_two(case.experts))
    operands.add_term("row_scale", powers_of_two(rows))

    dz, d_row_scale, d_bias = (result.cpu() for result in run(operands, moiety.grouped_dglu))
    expected_dz, expected_d_row_scale = backward_gemms.grouped_dglu(**operands.values)
    offsets = operands.values["offsets"]
    (assert_exact if recipe.exact else assert_close)(dz, expected_dz, offsets)
    for name, sums, expected in [
        ("d_row_scale", d_row_scale[:, None], expected_d_row_scale[:, None]),
        ("d_bias", d_bias, backward_gemms.group_sums(dz, offsets)),
    ]:
        if recipe.exact:
            assert_exact(sums, expected)
        else:
            assert_gradient_close(sums, expected, name, FP32_ERROR)


@recipes_for("dglu")
@every_device
def test_grouped_dglu(for_all):
    for_all(grouped_cases, check_dglu)


def check_wgrad(operands, groups):
    recipe, case, rows = operands.recipe, operands.case, sum(groups.counts) + groups.tail
    operands.add_grouped("dy", normal(rows, case.width), groups, recipe.dtype, recipe.x_order)
    operands.add_grouped("x", normal(rows, case.depth), groups, recipe.dtype, recipe.w_order)
    operands.add_offsets(groups)

    expected = backward_gemms.grouped_wgrad(**operands.values)
    out, accumulate = guarded_out(operands, *expected.shape), "accumulate" in recipe.options
    if accumulate:
        onto = normal(*expected.shape)
        out.array.copy_(onto)
        expected += onto
    run(
        operands,
        moiety.grouped_wgrad,
        out=list(out.array) if case.separate else out.array,
        accumulate=accumulate,
    )
    out.assert_intact("out")
    assert_exact(out.array.cpu().flatten(0, 1), expected.flatten(0, 1))


@recipes_for("wgrad")
@every_device
def test_grouped_wgrad(for_all):
    for_all(grouped_cases, check_wgrad)


def check_backward(operands, routing):
    recipe, shape = operands.recipe, (routing.tokens, operands.case.depth)
    operands.add_layer(routing)
    dout = few_signs(*shape, count=2) if recipe.exact else normal(*shape)
    _, z = run(operands, moiety.fused_moe, return_preactivation=True, **fp8_options(recipe, "x_scale"))
    given = place(dout, recipe.out_dtype, operands.device, recipe.out_order)
    gradients = run(operands, moiety.fused_moe_backward, dout=given, preactivation=z)._asdict()

    for name, expected in expected_gradients(operands.values, dout).items():
        if recipe.format and name in ("w1", "w2"):
            continue
        actual = gradients.pop(name).cpu()
        if recipe.exact:
            assert actual.shape == expected.shape, name
            assert_exact(actual.flatten(0, -2), expected.flatten(0, -2))
        else:
            assert_gradient_close(actual, expected, name, 1e-4 if recipe.dtype == FP32 else 1e-2)
    assert all(gradient is None for gradient in gradients.values())


@recipes_for("backward")
@every_device
def test_fused_moe_backward(for_all):
    for_all(routed_cases, check_backward)
