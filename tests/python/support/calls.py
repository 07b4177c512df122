"""Ready-made calls, as keyword arguments that the product and the oracle both take."""

import torch

from support import oracle
from support.arrays import FP16, integers, offsets_of, place, powers_of_two, sparse_integers
from support.card import half

# For 150 rows: what is given, and what a GPU makes of it.
BAD_OFFSETS = {
    "decreasing": ([50, 20, 90, 120], [50, 50, 90, 120]),
    "negative": ([-7, 30, -1, 60], [0, 30, 30, 60]),
    "oversized": ([10, 10**6, 40, 90], [10, 150, 150, 150]),
    "beyond-int32": ([-(2**40), 2**32 + 5, 2**62, 0], [0, 150, 150, 150]),
    # The running end crosses a batch of 32 groups.
    "decreasing-for-long": ([100, *range(70), 130], [100] * 71 + [130]),
}


def integer_gemm(device, counts=(5, 0, 77, 130), n=136, k=72, dtype=None, order="row", tail=3):
    """Exact in FP32. The `tail` rows past the last offset hold NaN."""
    dtype = dtype or half(device)
    x = place(integers(sum(counts) + tail, k), dtype, device)
    x[sum(counts) :] = torch.nan
    return {
        "x": x,
        "w": place(integers(len(counts), n, k), dtype, device, order),
        "offsets": offsets_of(counts, device),
    }


def random_gemm(device, counts=(1, 127, 129, 255), n=512, k=256, dtype=None, scale=1):
    """Sums with a standard deviation of `scale`."""
    dtype = dtype or half(device)
    return {
        "x": place(torch.randn(sum(counts), k), dtype, device),
        "w": place(torch.randn(len(counts), n, k) * scale / k**0.5, dtype, device),
        "offsets": offsets_of(counts, device),
    }


def random_ids(tokens, top_k, experts):
    """A token may name an expert twice."""
    return torch.randint(experts, (tokens, top_k), dtype=torch.int32)


def ids_with_counts(counts, top_k):
    """Shuffled ids that send `counts[e]` slots to expert e. Spare slots get -1."""
    ids = torch.arange(len(counts), dtype=torch.int32).repeat_interleave(torch.tensor(counts))
    ids = torch.nn.functional.pad(ids, (0, -len(ids) % top_k), value=-1)
    return ids[torch.randperm(len(ids))].view(-1, top_k)


def integer_layer(device, ids=None, experts=6, hidden=136, width=72, activation="reglu", dtype=FP16):
    """FP16 with biases and column-major weights. Sparse weights keep every intermediate exact."""
    ids = random_ids(90, 3, experts) if ids is None else ids
    return {
        "x": place(integers(len(ids), hidden), dtype, device),
        "w1": place(sparse_integers(experts, 2 * width, hidden), dtype, device, "column"),
        "w2": place(sparse_integers(experts, hidden, width), dtype, device, "column"),
        "ids": ids.to(device),
        "weights": powers_of_two(*ids.shape).to(device),
        "activation": activation,
        "bias1": place(integers(experts, 2 * width, bound=3), dtype, device),
        "bias2": place(integers(experts, hidden, bound=3), dtype, device),
    }


def random_layer(device, ids=None, experts=6, hidden=136, width=72, activation="swiglu", dtype=None):
    """As most models have it: SwiGLU with row-major weights and no biases."""
    dtype = dtype or half(device)
    ids = random_ids(90, 3, experts) if ids is None else ids
    rows = width * oracle.rows_per_column(activation)
    return {
        "x": place(torch.randn(len(ids), hidden), dtype, device),
        "w1": place(torch.randn(experts, rows, hidden) / hidden**0.5, dtype, device),
        "w2": place(torch.randn(experts, hidden, width) / width**0.5, dtype, device),
        "ids": ids.to(device),
        "weights": torch.randn(ids.shape).softmax(1).to(device),
        "activation": activation,
    }


def random_moe(device, experts=6, top_k=3, hidden=136, width=72, shared_width=200, dtype=None):
    """The settings of a layer object with a router and a gated shared expert."""

    def weights(*shape):
        return place(torch.randn(shape) / max(shape[-1], 1) ** 0.5, dtype or half(device), device)

    return {
        "w1": weights(experts, 2 * width, hidden),
        "w2": weights(experts, hidden, width),
        "top_k": top_k,
        "router_weight": weights(experts, hidden),
        "shared": {
            "w1": weights(2 * shared_width, hidden),
            "w2": weights(hidden, shared_width),
            "gate": weights(1, hidden)[0],
        },
    }


def unit_layer(device, ids):
    """Four experts, each slot weighted 0.5. Expert e outputs silu(1) * (e + 1) in every column."""
    ones = torch.ones(4, 256, 128, dtype=half(device))
    return {
        "x": torch.ones(len(ids), 128, dtype=half(device)).to(device),
        "w1": (ones / 128).to(device),
        "w2": (ones[:, :128] * torch.arange(1, 5)[:, None, None] / 128).to(device),
        "ids": ids.to(device),
        "weights": torch.full(ids.shape, 0.5).to(device),
    }


def separated(stacked):
    """A list of copies of the matrices, with their strides, unevenly spaced and out of address order."""
    order = "column" if stacked.stride(1) == 1 else "row"
    pool = place(
        stacked.new_full((2 * len(stacked), *stacked.shape[1:]), torch.nan),
        stacked.dtype,
        stacked.device,
        order,
    )
    places = torch.randperm(len(pool))[: len(stacked)]
    pool[places.to(pool.device)] = stacked
    return [pool[index] for index in places.tolist()]
