"""The backward pass of `row_scale * activation(z)` alone: `grouped_dglu` with an identity for its weights."""

import torch
from torch import Tensor

from moiety import _native
from moiety._activation import Activation
from moiety._gradients import grouped_dglu

# The product with the identity grows with the square of the width. Up to this one, memory hides most of it.
_STRIP_COLUMNS = 1024
_STRIP_MULTIPLE = 64


def activation_gradient(
    dy: Tensor,
    z: Tensor,
    offsets: Tensor,
    activation: str | Activation,
    row_scale: Tensor | None,
    max_sms: int | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of z, in dy's dtype, and of row_scale, in float32. Rows past the last offset give 0."""

    def of_strip(dy: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        identity = torch.eye(dy.shape[1], dtype=dy.dtype, device=dy.device)[None]
        gradients = grouped_dglu(
            dy,
            identity,
            offsets[-1:].sum(0, keepdim=True),
            z,
            activation=activation,
            row_scale=row_scale,
            max_sms=max_sms,
        )
        return gradients.d_preactivation, gradients.d_row_scale

    strips = -(-dy.shape[1] // _STRIP_COLUMNS)
    if strips <= 1:
        return of_strip(dy, z)
    dz, d_row_scale = dy.new_empty(z.shape), dy.new_zeros(len(dy), dtype=torch.float32)
    for strip in range(strips):
        spans = _native.slice_width(dy.shape[1], (strip, strips), activation, _STRIP_MULTIPLE)
        columns, first, second = (slice(*span) for span in spans)
        part, sums = of_strip(dy[:, columns], torch.cat([z[:, first], z[:, second]], 1))
        dz[:, first], dz[:, second] = part.tensor_split([first.stop - first.start], 1)
        d_row_scale += sums
    return dz, d_row_scale
