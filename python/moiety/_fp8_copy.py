"""16-bit weights in FP8, for the calls between two steps of an optimizer."""

from collections.abc import Sequence
from typing import Any

from moiety import _dispatch
from moiety._arrays.library import Array

_dispatch.define("fp8_copy", ("w", "w", "out", "max_sms"))


def with_first_matrix(w: Array | Sequence[Array], *options: Any) -> tuple[Any, ...]:
    """The operation's arguments. The first must be an array, which tells the library and the device."""
    return w[0] if isinstance(w, list | tuple) and w else w, w, *options


def fp8_copy(w: Array | Sequence[Array], *, out: Array | None = None, max_sms: int | None = None) -> Any:
    """What `precision="fp8"` makes of these weights, for both passes. Calls take it as `fp8_w1` or `fp8_w2`.

    They then read it in place of the weights, so make it again whenever those change. Its layout is the
    device's own and may change between releases, so do not store it.

    Args:
        w: [E,N,K] bfloat16 or float16, with contiguous rows or columns; or a list of E such matrices.
        out: An earlier copy of weights of this shape, to write over.
        max_sms: The most blocks in any launch, which leaves the other SMs free.

    Returns:
        uint8, a little over two bytes for each weight. It is empty where those calls would not use FP8.
    """
    return _dispatch.call("fp8_copy", with_first_matrix(w, out, max_sms), out)
