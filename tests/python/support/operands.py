"""The operands of a property test's case: values on the host, for the oracle, and arguments for the product.

All values lie on a grid that every dtype and format holds, and that keeps a GEMM's sums exact in FP32. So
quantizing loses nothing, and the product and the oracle agree on which side of a kink each sum lies.
"""

import math

import torch

import moiety
from support import oracle
from support.arrays import BF16, integers, offsets_of, place, powers_of_two
from support.calls import separated
from support.cases import PARAMETERS
from support.formats import E4M3, E8M0, FP4_VALUES, blocks_in, spread

CODES = torch.tensor([0.0, 1, 2, 3, 4, 6, -1, -2, -3, -4, -6])  # the integers of e2m1
WHOLE = 2**30
# The rows and columns under one scale.
BLOCKS = {
    "fp8": (WHOLE, WHOLE),
    "fp8_channel": (1, WHOLE),
    "fp8_block": (128, 128),
    "int8": (1, WHOLE),
    "int4": (1, 128),
    "uint4": (1, 64),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
}


def chosen(values, *shape):
    return torch.as_tensor(values, dtype=torch.float32)[torch.randint(len(values), shape)]


def normal(*shape):
    """In steps of 1/32, and below 4."""
    return torch.randn(shape).mul(32).round().clamp(-127, 127) / 32


def few_signs(*shape, count):
    """0, but for at most `count` of -1 or 1 in each row."""
    places = (*shape[:-1], count)
    return torch.zeros(shape).scatter(-1, torch.randint(shape[-1], places), chosen([-1, 1], *places))


def fp4_pairs(codes):
    nibbles = torch.bucketize(codes.abs(), FP4_VALUES[:8]) + 8 * (codes < 0)
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def imported(format, codes, scales):
    """Weights of exactly `codes * scales`."""
    weights, group = moiety.QuantizedWeights, BLOCKS[format][1]
    match format:
        case "fp8":
            return weights.from_fp8(codes.to(E4M3), scales.flatten())
        case "fp8_channel":
            return weights.from_fp8(codes.to(E4M3), scales)
        case "fp8_block":
            return weights.from_fp8(codes.to(E4M3), scales, block=BLOCKS[format])
        case "int8":
            return weights.from_integers(codes.char(), scales[..., 0])
        case "int4":
            return weights.from_integers(codes.char(), scales.to(BF16), bits=4, group_size=group)
        case "uint4":
            scales = scales.to(BF16)
            return weights.from_integers((codes + 8).byte(), scales, -8 * scales, bits=4, group_size=group)
        case "mxfp8":
            return weights.from_fp8(codes.to(E4M3), scales.to(E8M0), block=BLOCKS[format])
        case "mxfp4":
            return weights.from_mxfp4(fp4_pairs(codes), scales.to(E8M0))
        case "nvfp4":
            factors = chosen([2**-6, 2**-7], len(codes))
            return weights.from_nvfp4(fp4_pairs(codes), (scales / factors[:, None, None]).to(E4M3), factors)
    raise KeyError(format)


class Operands:
    """`values` and `call` have the same keys. `options` are the product's alone."""

    def __init__(self, device, recipe, case):
        torch.default_generator.manual_seed(case.seed)
        self.device, self.recipe, self.case = device, recipe, case
        self.values, self.call, self.options = {}, {}, {"max_sms": case.max_sms}

    def add(self, name, values, dtype=None, order=None):
        """With an order, the argument lies amid poison."""
        self.values[name] = values
        if order:
            self.call[name] = place(values.to(dtype), dtype, self.device, order)
        else:
            self.call[name] = values.to(self.device, dtype) if dtype else values

    def add_term(self, name, values, order=None):
        """If the recipe has it."""
        if name in self.recipe.options:
            self.add(name, values, self.recipe.term_dtype, order)

    def random(self, *shape):
        return integers(*shape).float() if self.recipe.exact else normal(*shape)

    def rows(self, count):
        """Rows that meet FP8 weights lose nothing in e4m3: by a static scale, or by their blocks' peaks."""
        shape = count, self.case.depth
        if not self.recipe.fp8 or self.recipe.exact:
            return self.random(*shape)
        sevenths = integers(*shape, bound=7).float()
        sevenths[:, ::128] = chosen([-7, 7], *sevenths[:, ::128].shape)
        return sevenths / 4

    def add_weights(self, name, n, k, signs=None, depth=None):
        """With `signs`, a row has that many of -1 or 1 at most. Otherwise sums over `depth` are near 1."""
        recipe, shape = self.recipe, (self.case.experts, n, k)
        unit = 1 if recipe.exact else 2.0 ** -round(math.log2(depth or k) / 2)
        if not recipe.format:
            values = few_signs(*shape, count=signs) if signs else self.random(*shape) * unit
            self.add(name, values, recipe.dtype, recipe.w_order)
            if self.case.separate:
                self.call[name] = separated(self.call[name])
            return
        block, padded = BLOCKS[recipe.format], (*shape[:2], k + k % 2)  # FP4 codes come in pairs
        scales = chosen([1, 0.5, 0.25], shape[0], blocks_in(n, block[0]), blocks_in(padded[2], block[1]))
        scales *= 1 if signs else unit / 2
        each = spread(scales, block, padded)
        codes = few_signs(*padded, count=signs) / each if signs else chosen(CODES, *padded)
        weights = imported(recipe.format, codes, scales)
        self.values[name] = (codes * each)[..., :k]
        self.call[name] = (weights[:, :, :k] if k % 2 else weights).to(self.device)

    def add_grouped(self, name, values, groups, dtype, order):
        """With NaN past the last offset."""
        values[sum(groups.counts) :] = torch.nan
        self.add(name, values, dtype, order)

    def add_offsets(self, groups):
        self.add("offsets", offsets_of(groups.counts, "cpu"), self.case.index_dtype)

    def add_ids(self, routing):
        experts, shape = self.case.experts, (routing.tokens, routing.top_k)
        ids = torch.randint(experts, shape)
        match routing.pattern:
            case "distinct":  # slots beyond the number of experts have none
                ids = torch.rand(shape[0], experts).argsort(1)
                ids = torch.nn.functional.pad(ids, (0, shape[1]), value=-1)[:, : shape[1]].clone()
            case "skewed":
                ids = (torch.rand(shape) ** 4 * experts).long()
            case "one expert":
                ids[:] = self.case.seed % experts
            case "some absent":  # but every other token keeps its first slot
                absent = torch.rand(shape) < 0.5
                absent[::2, 0] = False
                ids = torch.where(absent, chosen([-1, -9, experts, 2**20], *shape).long(), ids)
            case "none present":
                ids = chosen([-1, experts], *shape).long()
        if routing.mapping == "first_expert":
            self.add("first_expert", 7)
            ids += 7
        elif routing.mapping == "expert_map":
            global_ids = torch.randperm(experts + 3)
            local_ids = global_ids.argsort()
            self.add("expert_map", local_ids.masked_fill(local_ids >= experts, -1), self.case.index_dtype)
            ids = torch.where((ids >= 0) & (ids < experts + 3), global_ids[ids.clamp(0, experts + 2)], ids)
        self.add("ids", ids, self.case.index_dtype)

    def add_layer(self, routing):
        """An exact one is so sparse that both passes' intermediates fit in the 8 bits of bfloat16.

        With FP8 weights its activations are integers up to 16, which e4m3 holds.
        """
        recipe, case, shape = self.recipe, self.case, (routing.tokens, routing.top_k)
        rows = case.width * oracle.rows_per_column(recipe.kind)
        on_input = "weight_on_input" in recipe.options
        weights = powers_of_two(*shape) if recipe.exact else torch.randint(4, 9, shape) / 8
        weights = weights.sign() if recipe.exact and recipe.fp8 and on_input else weights

        self.add("x", self.rows(routing.tokens), recipe.dtype, recipe.x_order)
        self.add_weights("w1", rows, case.depth, signs=3 * recipe.exact)
        self.add_weights("w2", case.depth, case.width, signs=4 * recipe.exact)
        self.add_ids(routing)
        self.add("weights", weights, recipe.term_dtype)
        self.add("activation", case.activation)
        self.add("weight_on_input", on_input)
        self.add_term("bias1", self.random(case.experts, rows), "row")
        self.add_term("bias2", self.random(case.experts, case.depth), "row")
        if "expert_activation" in recipe.options:
            choices = {"alpha": [1], "beta": [0], "limit": [math.inf]} | PARAMETERS[recipe.kind]
            parameters = torch.stack([chosen(values, case.experts) for values in choices.values()], 1)
            self.add("expert_activation", parameters, torch.float32)
