"""`precision=` where it is used, where it changes nothing, and where it is refused."""

import dataclasses
import pickle

import pytest
import torch
from support.arrays import FP16, offsets_of
from support.backends import dtypes
from support.calls import random_layer
from support.compare import raises

import moiety
from moiety._cli.model import Model


def quantized_layer(format, device="cpu"):
    call = random_layer(device, hidden=128, width=64)
    return call | {name: moiety.quantize(call[name], format) for name in ("w1", "w2") if format}


def each_operation(call):
    """As functions of `precision` that give the operation and its arguments."""
    x, w1, w2 = call["x"], call["w1"], call["w2"]
    offsets = offsets_of([15] * 6, x.device)
    return {
        "grouped_gemm": lambda p: (
            moiety.grouped_gemm,
            {"x": x, "w": w1, "offsets": offsets, "precision": p},
        ),
        "fused_moe": lambda p: (moiety.fused_moe, call | {"precision": p}),
        "batched_moe": lambda p: (
            moiety.batched_moe,
            {"x": x.view(6, 15, -1), "w1": w1, "w2": w2, "counts": offsets // 6, "precision": p},
        ),
        "MoE": lambda p: (
            moiety.MoE(w1, w2, 3, precision=p),
            {name: call[name] for name in ("x", "ids", "weights")},
        ),
    }


every_operation = pytest.mark.parametrize("name", ["grouped_gemm", "fused_moe", "batched_moe", "MoE"])


@every_operation
@pytest.mark.parametrize(
    ("format", "precision"),
    [("mxfp4", "fp4"), ("nvfp4", "fp4"), *((format, "fp8") for format in ("mxfp8", "nvfp4", "int4", None))],
)
def test_the_cpu_keeps_its_rows(name, format, precision):
    make = each_operation(quantized_layer(format))[name]
    (operation, call), (usual, usual_call) = make(precision), make(None)
    assert torch.equal(operation(**call), usual(**usual_call))
    assert set(dtypes(operation, **call)) == {"bfloat16"}


@every_operation
@pytest.mark.parametrize(
    ("format", "held"), [("int4", "int4"), ("mxfp8", "float8_e4m3fn"), (None, "bfloat16")]
)
def test_fp4_needs_weights_in_fp4(name, format, held):
    with raises(ValueError, f"precision is 'fp4', but w|holds {held}; expected mxfp4 or nvfp4 weights"):
        operation, call = each_operation(quantized_layer(format))[name]("fp4")
        operation(**call)


def test_fp4_needs_both_routed_projections_but_no_shared_one():
    call, plain = quantized_layer("nvfp4"), quantized_layer(None)
    with raises(ValueError, "precision is 'fp4', but w2 holds bfloat16"):
        moiety.fused_moe(**call | {"w2": plain["w2"]}, precision="fp4")
    layer = moiety.MoE(call["w1"], call["w2"], 3, shared=moiety.SharedExpert(plain["w1"][0], plain["w2"][0]))
    batch = {name: call[name] for name in ("x", "ids", "weights")}
    assert torch.equal(dataclasses.replace(layer, precision="fp4")(**batch), layer(**batch))


@every_operation
@pytest.mark.parametrize(
    ("precision", "error", "words"),
    [("FP4", ValueError, "precision|None, 'fp8' or 'fp4'|'FP4'"), (4, TypeError, "precision|a string")],
)
def test_a_bad_precision(name, precision, error, words):
    with raises(error, words):
        operation, call = each_operation(quantized_layer("mxfp4"))[name](precision)
        operation(**call)


def test_pickles_and_shards_keep_it():
    call = quantized_layer("mxfp4")
    layer = moiety.MoE(call["w1"], call["w2"], 3, precision="fp4")
    assert (
        pickle.loads(pickle.dumps(layer)).precision == layer.shard(expert_parallel=(1, 2)).precision == "fp4"
    )


@every_operation
def test_it_reaches_the_library_through_a_graph(name):
    def run(format):
        operation, call = each_operation(quantized_layer(format))[name]("fp4")
        torch.compiler.reset()
        return torch.compile(lambda: operation(**call), fullgraph=True, backend="eager")(), operation(**call)

    assert torch.equal(*run("mxfp4"))
    with raises(ValueError, "precision is 'fp4'"):
        run("int4")


def test_explain_shows_the_dtype_of_each_gemm_only():
    explanation = moiety.explain(moiety.fused_moe, **random_layer("cpu", dtype=FP16))
    assert [kernel.dtype for kernel in explanation.kernels] == [None, "float16", "float16", None]
    assert "in float16" in str(explanation)


@pytest.mark.parametrize(
    ("shape", "rows_each", "quantized"),
    [
        ((128, 8, 4096, 1536), 32, []),  # decoding the weights takes all the time
        ((128, 8, 4096, 1536), 128, ["up", "down"]),
        ((128, 8, 2048, 768), 128, ["up"]),  # the activations' pass costs more than it saves
        ((64, 6, 1536, 512), 1024, ["up"]),
        ((8, 2, 4096, 14336), 128, ["up"]),  # a few long tiles would lose their overlap with the up GEMM
        ((8, 2, 4096, 14336), 1024, ["up", "down"]),
        ((16, 1, 5120, 256), 128, []),  # a row of x serves too few products
    ],
)
def test_hopper_quantizes_the_rows_of_each_gemm_that_gains_by_it(shape, rows_each, quantized):
    model = Model(
        *shape, "bfloat16", moiety.Activation("swiglu"), False, False, None, format="int4", precision="fp8"
    )
    kernels = model.plan("H100", rows_each * model.experts // model.top_k).kernels
    assert [kernel.step for kernel in kernels if kernel.dtype == "float8_e4m3fn"] == quantized
