"""Where a call leaves for torch's operators.

Those are written on top of the public functions, so nothing down here imports them. The package fills in the
hooks when it is imported; see `moiety._torch_hooks`.
"""

from collections.abc import Callable
from typing import Any

traced: Callable[..., Any]
"""Takes a call that torch.compile is tracing."""

traced_shard: Callable[..., Any]
"""Takes such a call of a shard that cuts arrays from the whole layer."""

recorded: Callable[..., Any]
"""Takes an eager call that autograd records, or that a dispatch mode sees."""
