"""NumPy, JAX, CuPy and bare DLPack arrays: the kind of the result, and the order of the work."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import oracle, process
from support.arrays import BF16, FP16, FP32, name_of
from support.backends import every_device, keep_busy, through_parts
from support.calls import integer_gemm, integer_layer
from support.compare import assert_exact
from support.dlpack import Foreign

import moiety


def converted(call, convert):
    return {name: convert(value) if torch.is_tensor(value) else value for name, value in call.items()}


def to_numpy(tensor):
    if tensor.dtype == BF16:
        return tensor.view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)
    return tensor.numpy()


def assert_same(array, expected):
    """`array` is on the host or copies itself there. Float64 holds every value of the other types."""
    dtype = getattr(torch, array.dtype.name)
    assert_exact(torch.from_numpy(np.asarray(array).astype(np.float64)).to(dtype), expected.cpu())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
def test_numpy_in_gives_numpy_out(dtype):
    call = integer_gemm("cpu", dtype=dtype, order="column")
    arrays = converted(call, to_numpy)
    for w in (arrays["w"], list(arrays["w"])):
        out = moiety.grouped_gemm(**arrays | {"w": w})
        assert (type(out), out.dtype) == (np.ndarray, arrays["x"].dtype)
        assert_same(out, oracle.grouped_gemm(**call))


def test_numpy_runs_the_layer_and_its_parts():
    call = integer_layer("cpu")
    arrays = converted(call, to_numpy)
    assert {type(array) for array in moiety.permute(arrays["x"], arrays["ids"], 6)} == {np.ndarray}
    for out in (moiety.fused_moe(**arrays), through_parts(arrays)):
        assert type(out) is np.ndarray
        assert_same(out, oracle.fused_moe(**call))


def test_numpy_strides_may_be_negative():
    call = integer_layer("cpu")
    backwards = converted(call, lambda tensor: np.flip(np.flip(to_numpy(tensor)).copy()))
    out = np.flip(np.full(call["x"].shape, np.nan, np.float16))
    assert moiety.fused_moe(**backwards, out=out) is out
    assert_same(out, oracle.fused_moe(**call))


def test_numpy_inputs_may_be_read_only_but_not_out():
    call = integer_gemm("cpu", dtype=FP16)
    arrays = converted(call, to_numpy)
    arrays["w"].flags.writeable = False
    out = moiety.grouped_gemm(**arrays, out_dtype=np.float32)
    assert out.dtype == np.float32
    assert_same(out, oracle.grouped_gemm(**call))
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"out.*read-only"):
        moiety.grouped_gemm(**arrays, out=out)


def test_the_first_array_decides_the_kind_of_the_result():
    call = integer_gemm("cpu", dtype=FP16)
    assert type(moiety.grouped_gemm(**call | {"x": to_numpy(call["x"])})) is np.ndarray
    assert type(moiety.grouped_gemm(**call | {"w": to_numpy(call["w"])})) is torch.Tensor


def check_jax(jax, device):
    """JAX dispatches ahead: x is still being computed at the call, and the result is consumed at once."""

    @jax.jit
    def slowly(x, ballast):
        ballast = jax.lax.fori_loop(0, 64, lambda _, values: jax.numpy.roll(values, 1) + 1, ballast)
        return x * (ballast.max() / 64).astype(x.dtype)

    def to_jax(tensor):
        return jax.device_put(to_numpy(tensor), device)

    ballast = to_jax(torch.zeros(2**18 if device.platform == "cpu" else 2**24))
    layer, gemm = integer_layer("cpu"), integer_gemm("cpu")
    for run, call, expected in [
        (lambda arrays: moiety.grouped_gemm(**arrays), gemm, oracle.grouped_gemm),
        (lambda arrays: moiety.fused_moe(**arrays), layer, oracle.fused_moe),
        (through_parts, layer, oracle.fused_moe),
    ]:
        arrays = converted(call, to_jax)
        for sign in (1, -1):  # nothing compiles the second time
            out = run(arrays | {"x": slowly(to_jax(sign * call["x"]), ballast)})
            assert_same(-out, -expected(**call | {"x": sign * call["x"]}))
            assert isinstance(out, jax.Array)
            assert (out.dtype, out.devices()) == (arrays["x"].dtype, {device})


@pytest.mark.slow
@every_device
def test_jax_in_gives_jax_out_in_order(backend):
    """In a process of its own, since conftest.py keeps this one's JAX off the GPU."""
    pytest.importorskip("jax")
    program = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import jax, torch, test_libraries
        torch.manual_seed(0)
        try:
            device = jax.devices({backend.device!r})[0]
        except RuntimeError:
            print("absent")
        else:
            test_libraries.check_jax(jax, device)
            print("checked")
    """
    outcome = process.run(program, JAX_PLATFORMS="")
    if outcome == "absent":
        pytest.skip("this JAX has no CUDA back end")
    assert outcome == "checked"


@pytest.mark.gpu
@pytest.mark.slow
def test_cupy_in_gives_cupy_out_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    call = integer_layer("cuda")
    arrays = converted(call, cupy.from_dlpack)
    for run in (lambda arrays: moiety.fused_moe(**arrays), through_parts):
        run(arrays)  # compiling would give the stream time to drain
        later = call["x"].flip(0)
        expected = oracle.fused_moe(**call | {"x": later})
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                keep_busy()
                call["x"].copy_(later)
            out = run(arrays)
            assert (type(out), out.dtype) == (cupy.ndarray, cupy.float16)
            assert_same(out.get(), expected)


@every_device
def test_any_dlpack_producer_is_read(backend):
    call = integer_layer(backend.device)
    out = call["x"].new_empty(call["x"].shape)
    workspace = out.new_empty(moiety.explain(moiety.fused_moe, **call).workspace_bytes, dtype=torch.uint8)
    moiety.fused_moe(**converted(call | {"out": out, "workspace": workspace}, Foreign))
    assert_exact(out, oracle.fused_moe(**call))


@pytest.mark.gpu
def test_a_dlpack_producer_is_told_the_stream_of_the_work():
    call, stream = integer_gemm("cuda"), torch.cuda.Stream()
    w = Foreign(call["w"])
    moiety.grouped_gemm(**call | {"w": w})
    with torch.cuda.stream(stream):
        moiety.grouped_gemm(**call | {"w": w})
    stream.synchronize()
    assert list(dict.fromkeys(w.streams)) == [1, stream.cuda_stream]  # DLPack calls the default stream 1


def test_import_needs_no_array_library_and_no_cuda():
    printed = process.run("""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "numpy", "jax", "cupy"]))  # importing them now fails
        import moiety
        mapped = open("/proc/self/maps").read()
        print([name for name in ("libcuda", "libnvrtc") if name in mapped])
    """)
    assert printed == "[]"
