"""`moiety::grouped_gemm` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from moiety import _operations
from moiety._activation import rows_per_column
from moiety._backward import grouped_sum
from moiety._gradients import DgluGradients, grouped_dglu, grouped_wgrad
from moiety._lora import factors_of
from moiety._torch.activation_gradient import activation_gradient
from moiety._torch.lora_gradient import lora_gradients
from moiety._torch.named import deliver, named, parameters_of, result_dtype
from moiety._torch.table import Given, activation_text
from moiety._torch.weights import Packed


@named([*parameters_of("grouped_gemm"), "save"], "(Tensor, Tensor)")
def grouped_gemm(given: Given) -> tuple[Tensor, Tensor]:
    """The result, and the preactivation, which is empty without `save`."""
    save = given.pop("save")
    result: Any = _operations.grouped_gemm(**given, return_preactivation=save)
    return result if save else (result, result.new_empty(0))


@grouped_gemm.fake
def _(given: Given) -> tuple[Tensor, Tensor]:
    x, n = given["x"], given["w"].shape[1]
    columns = n // rows_per_column(given["activation"] or "identity")
    out = x.new_empty(x.shape[0], columns, dtype=result_dtype(x, given["out_dtype"]))
    return out, out.new_empty((x.shape[0], n) if given["save"] else (0,))


def _is_linear(given: Given) -> bool:
    """Then the result is the preactivation, and so is its gradient."""
    kind = (activation_text(given["activation"]) or "identity").partition(",")[0]
    return given["row_scale"] is None and kind == "identity"


def _weight_gradient(
    dz: Tensor, x: Tensor, w: Packed, offsets: Tensor, alpha: Tensor | float | None, options: Given
) -> Tensor:
    dw = w.empty_gradient(None if alpha is None else torch.float32)
    grouped_wgrad(dz, x, offsets, out=dw, **options)
    if alpha is None:
        return dw
    if isinstance(alpha, Tensor):  # torch reads one value from the host with no copy
        alpha = alpha.reshape(()) if alpha.numel() == 1 else alpha.to(dw.device).reshape(-1, 1, 1)
    return torch.mul(dw, alpha, out=w.empty_gradient())


@named(
    [
        "dout",
        "x",
        "w",
        "alpha",
        "row_scale",
        "offsets",
        "preactivation",
        "activation",
        "lora",
        "adapters",
        "precision",
        "max_sms",
        "needs",
    ]
)
def grouped_gemm_backward(given: Given) -> list[Tensor]:
    """The gradients of bias and row_scale are float32."""
    dy, x, alpha, offsets = (given[name] for name in ("dout", "x", "alpha", "offsets"))
    w, needs, max_sms = Packed.of(given["w"]), given["needs"], given["max_sms"]
    # Of the products with plain weights. As in the forward pass, an adapter keeps them in 16 bits.
    options = {"precision": given["precision"] if given["lora"] is None else None, "max_sms": max_sms}
    dz = dy.to(x.dtype).contiguous()
    summed = dy  # for the bias, which may be wider than x
    found: dict[str, Tensor] = {}
    if not _is_linear(given):
        dz, found["row_scale"] = activation_gradient(
            dz,
            given["preactivation"],
            offsets,
            given["activation"] or "identity",
            given["row_scale"],
            max_sms,
        )
        found["row_bias"] = summed = dz
    elif "row_bias" in needs:
        unused = torch.arange(len(dz), device=dz.device)[:, None] >= offsets[-1:].sum()
        found["row_bias"] = dz.masked_fill(unused, 0)

    def through_weights(factor: Tensor | float | None) -> DgluGradients:
        """`factor * dz @ w` for weights of any kind, and each row's dot product with x."""
        return grouped_dglu(dz, given["w"], offsets, x, activation="identity", alpha=factor, max_sms=max_sms)

    if "x" in needs and w.is_plain(x.dtype):
        transposed = w._replace(tensors=[tensor.mT for tensor in w.tensors]).unpack()
        found["x"] = _operations.grouped_gemm(dz, transposed, offsets, alpha=alpha, **options)
    elif "x" in needs:
        found["x"] = through_weights(alpha).d_preactivation
    if "w" in needs:
        found["w"] = _weight_gradient(dz, x, w, offsets, alpha, options)
    if "bias" in needs:
        found["bias"] = grouped_sum(summed, offsets, max_sms=max_sms)
    if "alpha" in needs:
        found["alpha"] = through_weights(None).d_row_scale
    is_adapted = given["lora"] is not None and {"x", "alpha", "lora"} & set(needs)
    factors = lora_gradients(given, dz, found) if is_adapted else []
    if "alpha" in needs:
        by_expert = grouped_sum(found["alpha"][:, None], offsets, max_sms=max_sms).flatten()
        found["alpha"] = by_expert.sum_to_size(alpha.numel()).reshape(alpha.shape).to(alpha)
    return [gradient for name in needs for gradient in (factors if name == "lora" else [found[name]])]


@grouped_gemm_backward.fake
def _(given: Given) -> list[Tensor]:
    x, w, alpha = given["x"], given["w"], given["alpha"]
    rows, (experts, n, _k) = x.shape[0], w.shape
    empty = {
        "x": lambda: x.new_empty(x.shape),
        "w": w.empty_gradient,
        "row_bias": lambda: x.new_empty(rows, n),
        "bias": lambda: x.new_empty(experts, n, dtype=torch.float32),
        "alpha": lambda: alpha.new_empty(alpha.shape),
        "row_scale": lambda: x.new_empty(rows, dtype=torch.float32),
    }
    factors = [factor.new_empty(factor.shape) for factor in factors_of(given["lora"])]
    return [each for name in given["needs"] for each in (factors if name == "lora" else [empty[name]()])]


def _unused(known: Given) -> tuple[()]:
    if not (known["save"] or _is_linear(known)):
        raise ValueError("moiety::grouped_gemm needs save=True for this backward pass")
    return ()


grouped_gemm.differentiate(
    grouped_gemm_backward,
    ("x", "w", "bias", "row_bias", "alpha", "row_scale", "lora"),
    ("out", "preactivation"),
    _unused,
)


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    out, both = given["out"], bool(given["return_preactivation"])
    changes: Given = {"save": both or (grad and not _is_linear(given))}
    if out is not None:
        changes["out_dtype"] = torch.float32 if given["accumulate"] else out.dtype
    result, preactivation = grouped_gemm(given | changes)
    result = deliver("grouped_gemm", result, out, given["accumulate"])
    return (result, preactivation.to(result.dtype)) if both else result
