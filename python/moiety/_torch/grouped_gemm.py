"""`moiety::grouped_gemm` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety._activation import rows_per_column
from moiety._torch import arguments, rules
from moiety._torch.activation_gradient import activation_gradient
from moiety._torch.operator import operator, without_autocast

_DIFFERENTIABLE = ("x", "w", "bias", "row_bias", "alpha", "row_scale")


@operator(
    "(Tensor x, Tensor[] w, Tensor? bias, Tensor? row_bias, Tensor? alpha, Tensor? row_scale, "
    "Tensor offsets, Tensor? x_scale, *, bool save, str activation, float? alpha_number, "
    "float? x_scale_number, ScalarType? out_dtype, bool fast_accumulation, str? tactic, int? max_sms) "
    "-> (Tensor, Tensor)"
)
def grouped_gemm(
    x: Tensor,
    w: list[Tensor],
    bias: Tensor | None,
    row_bias: Tensor | None,
    alpha: Tensor | None,
    row_scale: Tensor | None,
    offsets: Tensor,
    x_scale: Tensor | None,
    *,
    save: bool,
    activation: str,
    alpha_number: float | None,
    x_scale_number: float | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation, which is empty without `save`."""
    result: Any = moiety.grouped_gemm(
        x,
        arguments.unpack_weights(w),
        offsets,
        bias=bias,
        row_bias=row_bias,
        alpha=arguments.join_scale(alpha, alpha_number),
        row_scale=row_scale,
        activation=arguments.unpack_activation(activation),
        x_scale=arguments.join_scale(x_scale, x_scale_number),
        return_preactivation=save,
        **options,
    )
    return result if save else (result, result.new_empty(0))


@grouped_gemm.register_fake
def _(x: Tensor, w: list[Tensor], *_: Any, **options: Any) -> tuple[Tensor, Tensor]:
    rows, n = x.shape[0], arguments.shape_of(w)[1]
    columns = n // rows_per_column(arguments.unpack_activation(options["activation"]))
    out = x.new_empty(rows, columns, dtype=arguments.result_dtype(x, options["out_dtype"]))
    return out, out.new_empty((rows, n) if options["save"] else (0,))


def _is_linear(activation: str, row_scale: Tensor | None) -> bool:
    """Then the result is the pre-activation, and so is its gradient."""
    return row_scale is None and activation.partition(",")[0] == "identity"


def _weight_gradient(
    dz: Tensor, x: Tensor, w: list[Tensor], offsets: Tensor, alpha: Tensor | float | None, max_sms: int | None
) -> Tensor:
    dw = arguments.empty_gradient(w, None if alpha is None else torch.float32)
    moiety.grouped_wgrad(dz, x, offsets, out=dw, max_sms=max_sms)
    if alpha is None:
        return dw
    if isinstance(alpha, Tensor):  # torch reads one value from the host with no copy
        alpha = alpha.reshape(()) if alpha.numel() == 1 else alpha.to(dw.device).reshape(-1, 1, 1)
    return torch.mul(dw, alpha, out=arguments.empty_gradient(w))


@operator(
    "(Tensor dy, Tensor x, Tensor[] w, Tensor? alpha, Tensor? row_scale, Tensor offsets, "
    "Tensor preactivation, *, str[] needs, str activation, float? alpha_number, int? max_sms) -> Tensor[]"
)
def grouped_gemm_backward(
    dy: Tensor,
    x: Tensor,
    w: list[Tensor],
    alpha: Tensor | None,
    row_scale: Tensor | None,
    offsets: Tensor,
    preactivation: Tensor,
    *,
    needs: list[str],
    activation: str,
    alpha_number: float | None,
    max_sms: int | None,
) -> list[Tensor]:
    """The gradients in `needs`. Those of bias, row_scale and alpha are float32, and alpha's is [E]."""
    weights, factor = arguments.unpack_weights(w), arguments.join_scale(alpha, alpha_number)
    dz = dy.to(x.dtype).contiguous()
    summed = dy  # for the bias, which may be wider than x
    found: dict[str, Tensor] = {}
    if not _is_linear(activation, row_scale):
        dz, found["row_scale"] = activation_gradient(
            dz, preactivation, offsets, arguments.unpack_activation(activation), row_scale, max_sms
        )
        found["row_bias"] = summed = dz
    elif "row_bias" in needs:
        unused = torch.arange(len(dz), device=dz.device)[:, None] >= offsets[-1:].sum()
        found["row_bias"] = dz.masked_fill(unused, 0)

    def through_weights(alpha: Tensor | float | None) -> moiety.DgluGradients:
        """`alpha * dz @ w` for weights of any kind, and each row's dot product with x."""
        return moiety.grouped_dglu(
            dz, weights, offsets, x, activation="identity", alpha=alpha, max_sms=max_sms
        )

    if "x" in needs and w[0].dtype == x.dtype:
        transposed = arguments.unpack_weights([tensor.mT for tensor in w])
        with without_autocast():
            found["x"] = moiety.grouped_gemm(dz, transposed, offsets, alpha=factor, max_sms=max_sms)
    elif "x" in needs:
        found["x"] = through_weights(factor).d_preactivation
    if "w" in needs:
        found["w"] = _weight_gradient(dz, x, w, offsets, factor, max_sms)
    if "bias" in needs:
        found["bias"] = moiety.grouped_sum(summed, offsets, max_sms=max_sms)
    if "alpha" in needs:
        by_row = through_weights(None).d_row_scale
        found["alpha"] = moiety.grouped_sum(by_row[:, None], offsets, max_sms=max_sms).flatten()
    return [found[name] for name in needs]


@grouped_gemm_backward.register_fake
def _(dy: Tensor, x: Tensor, w: list[Tensor], *_: Any, needs: list[str], **options: Any) -> list[Tensor]:
    rows, (experts, n, _k) = x.shape[0], arguments.shape_of(w)
    shapes = {
        "x": x.shape,
        "row_bias": (rows, n),
        "bias": (experts, n),
        "alpha": (experts,),
        "row_scale": (rows,),
    }
    return [
        arguments.empty_gradient(w)
        if name == "w"
        else x.new_empty(shapes[name], dtype=x.dtype if name in ("x", "row_bias") else torch.float32)
        for name in needs
    ]


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    x, w, _bias, _row_bias, alpha, row_scale, offsets, _x_scale = inputs
    ctx.options = {name: keyword_only_inputs[name] for name in ("activation", "alpha_number", "max_sms")}
    if not (keyword_only_inputs["save"] or _is_linear(ctx.options["activation"], row_scale)):
        raise ValueError("moiety::grouped_gemm needs save=True for this backward pass")
    rules.keep_for_backward(ctx, x, w, alpha, row_scale, offsets, output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    _x, w, alpha, *_rest = saved = rules.kept(ctx)
    found = rules.gradients(ctx, grouped_gemm_backward, _DIFFERENTIABLE, dy, saved)
    found["w"] = arguments.unstack(found.get("w"), w, ctx.needs_input_grad[1])
    if "alpha" in found:
        found["alpha"] = found["alpha"].sum_to_size(alpha.numel()).reshape(alpha.shape).to(alpha)
    return *map(found.get, _DIFFERENTIABLE), None, None


grouped_gemm.register_autograd(_backward, setup_context=_setup)


def call(given: dict[str, Any], grad: bool) -> Any:
    """The public function, from its arguments by name."""
    alpha, alpha_number = arguments.split_scale(given["alpha"])
    x_scale, x_scale_number = arguments.split_scale(given["x_scale"])
    activation, out = arguments.pack_activation(given["activation"]), given["out"]
    out_dtype = arguments.pack_dtype(given["out_dtype"])
    if out is not None:
        out_dtype = torch.float32 if given["accumulate"] else out.dtype
    both = bool(given["return_preactivation"])
    result, preactivation = grouped_gemm(
        given["x"],
        arguments.pack_weights(given["w"]),
        given["bias"],
        given["row_bias"],
        alpha,
        given["row_scale"],
        given["offsets"],
        x_scale,
        save=both or (grad and not _is_linear(activation, given["row_scale"])),
        activation=activation,
        alpha_number=alpha_number,
        x_scale_number=x_scale_number,
        out_dtype=out_dtype,
        fast_accumulation=bool(given["fast_accumulation"]),
        tactic=given["tactic"],
        max_sms=given["max_sms"],
    )
    result = arguments.deliver("grouped_gemm", result, out, given["accumulate"])
    return (result, preactivation.to(result.dtype)) if both else result
