"""INT4 weights as GPTQ leaves them with act-order: each column names its group."""

from typing import Any

import torch
from torch import Tensor

GROUP = 128
LARGEST_CODE = 7


def quantize(w: Tensor) -> Any:
    """Each expert gets a random order. The codes and scales take as many bytes as `moiety.quantize` gives."""
    import moiety

    experts, n, k = w.shape
    order = torch.rand(experts, k, device=w.device).argsort(1)
    groups = order.argsort(1) // GROUP
    scales = w.gather(2, order[:, None].expand_as(w)).view(experts, n, -1, GROUP).abs().amax(3) / LARGEST_CODE
    codes = (w / scales.gather(2, groups[:, None].expand_as(w))).round().to(torch.int8)
    return moiety.QuantizedWeights.from_compressed_tensors(codes, scales, weight_g_idx=groups, bits=4)
