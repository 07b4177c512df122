"""Moiety's kernels with one kind of instruction broken. Each must fault or be wrong in some timing."""

import re
from functools import partial

import pytest
import torch
from support import oracle, simulator
from support.arrays import BF16, FP16, FP32
from support.backends import TACTICS, Backend
from support.backward_gemms import scaled_operands
from support.calls import ids_with_counts, integer_gemm, integer_layer
from support.card import CARD
from support.compare import assert_exact

import moiety

pytestmark = pytest.mark.simulator


def backend_like(pattern):
    return min((backend for backend in TACTICS["cuda"] if re.fullmatch(pattern, backend.tactic)), key=str)


def layer(tactic):
    """Its K wraps the longest ring of stages, and each block takes several tiles."""
    call = integer_layer("cuda", ids_with_counts([70, 0, 41, 3], 3), 4, hidden=712, width=136)
    return lambda: backend_like(tactic).fused_moe(**call, max_sms=2), oracle.fused_moe(**call)


def gemm(tactic):
    call = integer_gemm("cuda", [20, 9], n=72, k=1536, tail=0)
    return lambda: backend_like(tactic).grouped_gemm(**call, out_dtype=FP32), oracle.grouped_gemm(**call)


def quantized_gemm(tactic, format, counts=(20, 0, 49), dtype=BF16, **options):
    """Other tests check its values. Here it must repeat the bits that it has with nothing broken."""
    call = integer_gemm("cuda", counts, n=264, k=3072, dtype=dtype, tail=0) | options
    call["w"] = moiety.quantize(call["w"].cpu() * torch.rand(3072).to(dtype), format).to("cuda")
    run = partial(Backend("cuda", tactic, tactic.split("_")[0]).grouped_gemm, **call, max_sms=2)
    return run, run()


def scaled_wgrad():
    """One pair takes all the tasks, so both of its accumulators and the ring of stages come round."""
    layout = {"columnwise": True, "swizzled": True}
    call, gradient = scaled_operands("cuda", ["mxfp8"] * 2, [40, 0, 390, 20], 144, 256, **layout)
    call |= {"tactic": "tcgen05_128x256_pair", "max_sms": 2}
    return lambda: moiety.grouped_wgrad(**call).flatten(0, 1), gradient.flatten(0, 1)


CALLS = {
    "wgmma": lambda: layer(r"wgmma_128x\d+"),
    "pair": lambda: layer(r"wgmma_.*_pair"),
    "split": lambda: gemm(r"wgmma_.*_split"),
    "decoding by warps": lambda: quantized_gemm("wgmma_128x32", "mxfp4", [5, 0, 8], out_dtype=FP32),
    "scaled sums": lambda: quantized_gemm("wgmma_128x32", "int4", [20, 9], FP16, out_dtype=FP32),
    "mma": lambda: gemm(r"mma_128x32"),
    "simt": lambda: gemm(r"simt_128x16"),
    "scaled_mma": lambda: layer(r"scaled_mma_128x64"),
    "tcgen05": lambda: layer(r"tcgen05_128x32"),
    "tcgen05 pair": lambda: layer(r"tcgen05_.*_pair"),
    "tcgen05 decoding": lambda: quantized_gemm("tcgen05_128x32", "int4"),
    "tcgen05 with block scales": lambda: quantized_gemm("tcgen05_256x192_pair", "nvfp4", precision="fp4"),
    "tcgen05 wgrad": scaled_wgrad,
}
ARCHITECTURES = {"scaled_mma": 120, "tcgen05": 100}  # the others run on Hopper


def case(name, *rest):
    architecture = ARCHITECTURES.get(name.split()[0], 90)
    is_absent = not CARD or CARD.architecture != architecture
    return pytest.param(name, *rest, marks=pytest.mark.skipif(is_absent, reason=f"needs SM{architecture}"))


def without(opcode):
    return rf"(@!?%?\w+\s+)?\b{opcode}[^;]*;", ""


NO_WAITS = r"mbarrier\.try_wait\S* (\w+),[^;]*;", r"mov.pred \1, 1;"
WARP_SPECIALISED = {
    "no mbarrier waits": NO_WAITS,
    "no waits for the kernel before": without(r"griddepcontrol\.wait"),
    "no consumers' barriers": without(r"bar\.sync %"),
    "no first barrier": without(r"bar\.sync\s+0"),
    "no expected bytes": (r"mbarrier\.arrive\.expect_tx(\S+ _, \[\S+\]),[^;]*;", r"mbarrier.arrive\1;"),
    "arrivals that do not wait for copies": (r"cp\.async\.(mbarrier\.arrive)\.noinc(\S+)", r"\1\2 _,"),
}
PROXY_FENCES = {"no proxy fences": without(r"fence\.proxy\.async\.shared")}
TENSOR_MEMORY = {
    "no fences before barriers": without(r"tcgen05\.fence::before"),
    "no fences after barriers": without(r"tcgen05\.fence::after"),
    "no waits for loads": without(r"tcgen05\.wait::ld"),
    **PROXY_FENCES,
}
MUTANTS = {
    "wgmma": {
        **WARP_SPECIALISED,
        **PROXY_FENCES,
        "no waits for products": without(r"wgmma\.wait_group"),
        "no waits for stores' reads": without(r"cp\.async\.bulk\.wait_group\.read"),
        "stores that do not transpose": (r"(stmatrix\S*)\.trans", r"\1"),
    },
    "pair": {
        "no cluster barriers": without(r"barrier\.cluster"),
        "no last cluster barrier": (r"(?s)(.*)barrier\.cluster\.arrive; barrier\.cluster\.wait;", r"\1"),
        "no multicast": (r"\.multicast::cluster(.*), %rs\d+,", r"\1,"),
    },
    "decoding by warps": PROXY_FENCES,
    "scaled sums": PROXY_FENCES,
    "split": {"no mbarrier waits": NO_WAITS},
    "mma": {
        "no waits for copies": without(r"cp\.async\.wait_group"),
        "waits that leave a group too many": (
            r"(cp\.async\.wait_group) (\d+)",
            lambda m: f"{m[1]} {int(m[2]) + 1}",
        ),
        "no barriers": without(r"bar\.sync"),
    },
    "simt": {"no barriers": without(r"bar\.sync")},
    "scaled_mma": WARP_SPECIALISED,
    "tcgen05": {
        **WARP_SPECIALISED,
        **TENSOR_MEMORY,
        "arrivals that do not wait for products": (
            r"tcgen05\.commit\S+ (\[\S+\]);",
            r"mbarrier.arrive.shared::cta.b64 _, \1;",
        ),
        "tensor memory that is never freed": without(r"tcgen05\.dealloc"),
    },
    "tcgen05 pair": {
        "no cluster barriers": without(r"barrier\.cluster"),
        **PROXY_FENCES,
        "commits that only block 0 sees": (
            r"(tcgen05\.commit\S+)\.multicast::cluster(\S+ \[\S+\]),[^;]*",
            r"\1\2",
        ),
    },
    "tcgen05 decoding": {"no waits for decoded weights": without(r"tcgen05\.wait::st")},
    "tcgen05 with block scales": {
        "no copies of scales": without(r"tcgen05\.cp"),
        **PROXY_FENCES,
    },
    "tcgen05 wgrad": {
        **{name: change for name, change in WARP_SPECIALISED.items() if name != "no first barrier"},
        **TENSOR_MEMORY,
        "no cluster barriers": without(r"barrier\.cluster"),
        "no copies of scales": without(r"tcgen05\.cp"),
        "no waits for stores' reads": without(r"cp\.async\.bulk\.wait_group\.read"),
    },
}


def check_in_every_timing(call, expected):
    for timing in simulator.TIMINGS:
        simulator.set_timing(timing)
        assert_exact(call(), expected)


@pytest.mark.parametrize("name", [case(name) for name in CALLS])
def test_the_kernels_themselves_are_right(name):
    with simulator.edited(str):  # under the mutants' limit of steps
        check_in_every_timing(*CALLS[name]())


@pytest.mark.parametrize(
    ("name", "mutant"), [case(name, mutant) for name in MUTANTS for mutant in MUTANTS[name]]
)
def test_a_mutant_fails(name, mutant):
    """A refusal of its PTX would be a RuntimeError, and so would not count."""
    call, expected = CALLS[name]()

    def mutated(ptx):
        return re.sub(*MUTANTS[name][mutant], ptx) if re.search("moiety_(gemm_|wgrad_tcgen05)", ptx) else ptx

    with simulator.edited(mutated), pytest.raises(AssertionError):
        check_in_every_timing(call, expected)
