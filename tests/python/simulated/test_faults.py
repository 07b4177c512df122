"""A small kernel for each thing that the simulator must refuse or find, and the same kernel put right."""

import re

import pytest
import torch
from support import driver, simulator

pytestmark = pytest.mark.simulator

# `out` is the address of 256 bytes, `map` that of their tensor map, and `room` that of 4 shared KiB.
# `done` is an mbarrier for one arrival. Thread 0 has `first`, and the first of the two warps has `lower`.
KERNEL = """
.extern .shared .align 1024 .b8 shared[];
.entry least(.param .u64 out_, .param .align 64 .b8 map_[128]) {
  .reg .b64 out, map, d; .reg .b32 room, done, r, s<4>; .reg .pred first, lower, p;
  ld.param.u64 out, [out_]; cvta.param.u64 map, map_; mov.u32 room, shared; add.u32 done, room, 4088;
  setp.eq.u32 first, %tid.x, 0; setp.lt.u32 lower, %tid.x, 32;
  @first mbarrier.init.shared.b64 [done], 1;
  barrier.cluster.arrive; barrier.cluster.wait;
  BODY
}"""
WAIT = "mbarrier.try_wait.parity.shared.b64 p, [done], 0;"
EXPECT = "@first mbarrier.arrive.expect_tx.shared.b64 _, [done], "
LOAD = "@first cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes "
STORE = "@first cp.async.bulk.global.shared::cta.bulk_group [out], [room], 16; cp.async.bulk.commit_group;"
STORED = "cp.async.bulk.wait_group.read 0;"
WRITE = "@!lower st.shared.u32 [room], 7;"
FENCE, SYNC = "fence.proxy.async;", "bar.sync 0;"
MULTIPLY = """wgmma.fence.sync.aligned; mov.b64 d, 0x1000080040;
  wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {s0, s1, s2, s3}, d, d, 0, 1, 1, 0, 0;
  wgmma.commit_group.sync.aligned;"""
MULTIPLIED = "wgmma.wait_group.sync.aligned 0;"
ALLOCATE = """@!lower ret; tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [room], 32;
  ld.shared.b32 r, [room];"""
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 r, 32;"
TENSOR_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {s0}, "
TCGEN05 = "@first tcgen05.mma.cta_group::1.kind::f16 [r], 0x401000080040, 0x401000080040, "
COMMITTED = "@first tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [done];" + WAIT

# Both warps share 32 columns at `r`, and have their own lanes of them at `s3`. `d` describes `room`.
SHARED = f"""@lower tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [room+4080], 32; {SYNC}
  ld.shared.b32 r, [room+4080]; and.b32 s3, %tid.x, 32; mad.lo.u32 s3, s3, 0x10000, r;
  mov.b64 d, 0x400000000040;"""
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
LOADED, TENSOR_STORED = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
READ, SET = f"{TENSOR_LOAD} [s3];", "tcgen05.st.sync.aligned.32x32b.x1.b32 [s3], {s0};"
PRODUCT = "@first tcgen05.mma.cta_group::1.kind::f16 [r], d, d, 0x8020010, 0;"
SCALED = "@first tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r], d, d, 0x8820000, [r+16], [r+16], 0;"
COPY = "@first tcgen05.cp.cta_group::1.32x128b.warpx4 [r+16], d;"
WAIT_AGAIN = WAIT.replace(", 0;", ", 1;")
COMMITTED_AGAIN = COMMITTED.replace(WAIT, WAIT_AGAIN)
SYNC_PAIR = "barrier.cluster.arrive; barrier.cluster.wait;"
RELEASE = "setp.eq.u32 p, %tid.x, 32; @p mbarrier.arrive.shared.b64 _, [done];"


# The upper warp loads `s0` from `room`, and releases it in `body`. The lower one refills it after `wait`.
def refilled(body, wait=WAIT):
    refill = f"{wait} {EXPECT} 64; {LOAD} [room], [map, {{0}}], [done]; {WAIT_AGAIN}"
    return f"@lower bra refill; ld.shared.u32 s0, [room]; {body} ret; refill: {refill}"


def sharing(body):
    return f"{SHARED} {body} {LOADED} {SYNC} @lower {FREE}"


# The odd block has `p`. The even one multiplies for both, after `body`.
def in_pair(body):
    product = PRODUCT.replace("0x8020010", "0x10040010") + COMMITTED.replace(WAIT, "")
    product = product.replace("b64 [done]", "multicast::cluster.b64 [done], 3")
    text = f"setp.eq.u32 p, %cluster_ctarank, 1; {body} @p bra odd; {product} odd: {WAIT} {SYNC_PAIR}"
    return sharing(text).replace("cta_group::1", "cta_group::2")


# In a body, <right|wrong> gives the two kernels.
FAULTS = [
    ("unknown instruction", "ret; <mov.u32|frobnicate.u32> r, 1;"),
    ("unknown modifier .cc", "add<|.cc>.u32 r, 1, 2;"),
    ("unknown operand 4", "add.u32 r, 1, 2<|, 3>;"),
    ("unknown type", "atom.global.add.<u32|f32> r, [out], 1;"),
    ("unknown name %clock", "mov.u32 r, <%laneid|%clock>;"),
    ("unknown directive .maxclusterrank", "<|.maxclusterrank 2;>"),
    ("out of bounds: 4 bytes at offset 256", "st.global.u32 [out+<252|256>], 0;"),
    ("out of bounds: 4 bytes at offset 4096", "ld.shared.u32 r, [room+<4092|4096>];"),
    ("out of bounds: .* of the parameters", "ld.param.u32 r, [map_+<124|128>];"),
    ("out of bounds: .* local memory", ".local .b32 own[2]; st.local.u32 [own+<4|8>], 0;"),
    ("not aligned to 16", "ld.global.v4.u32 {s0, s1, s2, s3}, [out+<16|8>];"),
    ("not aligned to 128", f"{EXPECT} 64; {LOAD} [room+<128|64>], [map, {{0}}], [done]; {WAIT}"),
    ("within a 16-byte vector", f"{EXPECT} 64; {LOAD} [room], [map, {{<4|1>}}], [done]; {WAIT}"),
    ("no tensor map", f"{EXPECT} 64; {LOAD} [room], [<map|out>, {{0}}], [done]; {WAIT}"),
    ("(?s)deadlock.* 16 bytes", f"{EXPECT} <64|80>; {LOAD} [room], [map, {{0}}], [done]; {WAIT}"),
    ("(?s)deadlock.*bar.sync", f"<|@lower> {SYNC} @first mbarrier.arrive.shared.b64 _, [done]; {WAIT}"),
    ("(?s)deadlock.*shfl", f"@first bra on; <|{WAIT}> on: shfl.sync.idx.b32 r, r, 0, 31, -1;"),
    (
        "deadlock",
        "<@first st.u32 [out], 1;|> spin: ld.acquire.gpu.u32 r, [out]; setp.eq.u32 p, r, 0; @p bra spin;",
    ),
    ("no mbarrier has been initialised", "@first mbarrier.arrive.shared.b64 _, [done+<0|-8>];"),
    ("more arrivals", "@first mbarrier.arrive.shared.b64 _, [done], <1|2>;"),
    (
        "has exited",
        """xor.b32 r, %cluster_ctarank, 1; mapa.shared::cluster.u32 r, room, r; ld.shared::cluster.u32 r, [r];
        <barrier.cluster.arrive; barrier.cluster.wait;|>""",
    ),
    ("no proxy fence", f"{WRITE} <{FENCE}|> {SYNC} {STORE} {STORED}"),
    ("no proxy fence", f"{WRITE} {SYNC} <{FENCE}|fence.proxy.async.global;> {STORE} {STORED}"),
    ("no proxy fence", f"<{WRITE} {FENCE}|{FENCE} {WRITE}> {SYNC} {STORE} {STORED}"),
    ("no proxy fence", f"{WRITE} <@!lower|@lower> {FENCE} {SYNC} {STORE} {STORED}"),
    ("no proxy fence", f"{WRITE} <{FENCE}|> {SYNC} {MULTIPLY} {MULTIPLIED}"),
    ("unused load", refilled(f"<{FENCE} {RELEASE}|{RELEASE} {FENCE}>")),
    ("unused load", refilled(RELEASE, f"<{WAIT} {FENCE}|{FENCE} {WAIT}>")),
    ("unused load", refilled(f"add.u32 s1, s0, 1; st.shared.u32 [room+64], <s1|7>; {RELEASE}")),
    ("unused load", refilled(f"mov.u32 <s1|s0>, 7; st.shared.u32 [room+64], s0; {RELEASE}")),
    ("unused load", refilled(f"setp.eq.u32 p, <s0|room>, 0; @p bra on; on: {RELEASE}")),
    ("is written while", f"{STORE} <{STORED}|> {SYNC} {WRITE} {STORED}"),
    ("is written while", f"{MULTIPLY} <{MULTIPLIED}|> {SYNC} {WRITE} {MULTIPLIED}"),
    ("ends while", f"{STORE} <{STORED}|>"),
    ("used before the wait", f"{MULTIPLY} mov.b32 r, s2; <{MULTIPLIED}|> add.f32 r, r, r; {MULTIPLIED}"),
    (
        "unknown bits in the matrix descriptor",
        MULTIPLY.replace("0x1000080040", "<0x1000080040|-1>") + MULTIPLIED,
    ),
    ("without freeing", f"{ALLOCATE} <{FREE}|>"),
    ("powers of two", (ALLOCATE + FREE).replace(", 32", ", <64|48>")),
    ("cannot reach", f"{ALLOCATE} {TENSOR_LOAD} [r+<0|0x200000>]; {LOADED} {FREE}"),
    ("out of bounds: lane 0", f"{ALLOCATE} {TENSOR_LOAD} [r+<31|32>]; {LOADED} {FREE}"),
    ("unknown bits in the instruction", f"{ALLOCATE} {FENCE} {TCGEN05} 0x802001<0|4>, 0; {COMMITTED} {FREE}"),
    ("no tcgen05.fence::after", sharing(f"{PRODUCT} {COMMITTED} <{AFTER}|> {READ}")),
    (
        "no tcgen05.fence::after",
        sharing(f"{READ} {LOADED} {BEFORE} <{SYNC} {AFTER}|{AFTER} {SYNC}> {PRODUCT} {COMMITTED}"),
    ),
    (
        "no tcgen05.fence::before",
        sharing(f"{READ} {LOADED} <{BEFORE}|> {SYNC} {AFTER} {PRODUCT} {COMMITTED}"),
    ),
    ("no wait .* tcgen05.ld", sharing(f"{READ} <{LOADED}|> {BEFORE} {SYNC} {AFTER} {PRODUCT} {COMMITTED}")),
    (
        "no wait .* tcgen05.st",
        sharing(f"{SET} <{TENSOR_STORED}|> {BEFORE} {SYNC} {AFTER} {PRODUCT} {COMMITTED}"),
    ),
    ("no wait .* tcgen05.mma", sharing(f"{PRODUCT} <{COMMITTED}|> {SYNC} {AFTER} {READ}")),
    ("no wait .* tcgen05.mma", sharing(f"{PRODUCT} {PRODUCT.replace('[r]', '[r+<0|4>]')} {COMMITTED}")),
    (
        "no wait .* tcgen05.mma",
        sharing(f"""{COPY} {COMMITTED} {SYNC} {AFTER} {SCALED} <{COMMITTED_AGAIN} {SYNC} {AFTER}|>
            {COPY} {COMMITTED}"""),
    ),
    ("dealloc.* no wait", sharing(f"{SET} <{TENSOR_STORED}|>")),
    ("written while a tcgen05", sharing(f"{PRODUCT} <{COMMITTED}|> {SYNC} {WRITE}")),
    (
        "written while a tcgen05",
        sharing(
            f"{COPY} <{COMMITTED}|> {SYNC} {EXPECT} 64; {LOAD} [room], [map, {{0}}], [done]; {WAIT_AGAIN}"
        ),
    ),
    ("another lane", sharing(f"{PRODUCT} setp.eq.u32 first, %tid.x, <0|1>; {COMMITTED}")),
    ("no proxy fence .* odd block", in_pair(f"{WRITE} <|@!p> {FENCE} {SYNC_PAIR}")),
    ("no proxy fence .* odd block", in_pair(f"{WRITE} <{FENCE} {SYNC_PAIR}|{SYNC_PAIR} {FENCE}>")),
    (
        "no proxy fence .* global",
        f"""@!lower st.global.u32 [out], 7; {SYNC} fence.proxy.async.<global|shared::cta>;
        {EXPECT} 64; {LOAD} [room], [map, {{0}}], [done]; {WAIT}""",
    ),
    ("unknown shape", f"{ALLOCATE} {FENCE} {TCGEN05} 0x<8|6>020010, 0; {COMMITTED} {FREE}"),
]


def run(body, timings=range(16)):
    """Returns the last timing's words."""
    for timing in timings:
        simulator.set_timing(timing)
        out = torch.zeros(64, dtype=torch.int32, device="cuda")
        arguments = [out, driver.tensor_map(out, [16])]
        ptx = KERNEL.replace("BODY", body)
        driver.launch(ptx, "least", arguments, blocks=2, cluster=2, threads=64, shared_bytes=4096)
    return out.tolist()


@pytest.mark.parametrize(("message", "body"), FAULTS, ids=[message for message, _ in FAULTS])
def test_a_fault_is_found_only_where_it_is(message, body):
    right, wrong = (re.sub(r"<([^<>|]*)\|([^<>|]*)>", choice, body) for choice in (r"\1", r"\2"))
    run(right)
    with pytest.raises(driver.DriverError, match=message):
        run(wrong)


def test_an_endless_loop_is_stopped():
    with simulator.edited(str), pytest.raises(driver.DriverError, match="endless"):
        run("again: bra again;")


@pytest.mark.parametrize(
    "read",
    [
        "ld.shared.u32 r, [room];",
        "discard.global.L2 [d], 128; ld.global.u32 r, [d];",
        f"{ALLOCATE} {TENSOR_LOAD} [r]; tcgen05.wait::ld.sync.aligned; {FREE} mov.b32 r, s0;",
    ],
    ids=["shared memory", "a discarded line", "tensor memory"],
)
def test_what_was_never_written_is_poison(read):
    assert run(f"add.u64 d, out, 127; and.b64 d, d, -128; {read} st.global.u32 [out], r;")[0] == -1


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("@first cp.async.cg.shared.global [room], [out], 16;", "cp.async.wait_all;"),
        (f"{EXPECT} 64; {LOAD} [room], [map, {{0}}], [done];", WAIT),
    ],
    ids=["cp.async", "TMA"],
)
def test_a_copy_lands_early_or_late(start, end):
    body = f"{start} ld.shared.u32 s0, [room]; {end} ld.shared.u32 s1, [room];"
    body += "@first st.v2.u32 [out+64], {s0, s1};"
    assert [run(body, [timing])[16:18] for timing in (2, 1)] == [[0, 0], [-1, 0]]
