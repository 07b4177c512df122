"""Connects the public functions to torch's operators, which are imported when a call first needs them."""

from typing import Any

from moiety._arrays import hooks


def _traced(name: str, arguments: tuple[Any, ...], out: Any) -> Any:
    from moiety._torch import traced

    return traced.call(name, arguments, out)


def _traced_shard(*arguments: Any) -> Any:
    from moiety._torch import traced

    return traced.call_shard(*arguments)


def _recorded(*arguments: Any, **options: Any) -> Any:
    from moiety._torch import recorded

    return recorded.call(*arguments, **options)


def connect() -> None:
    hooks.traced, hooks.traced_shard, hooks.recorded = _traced, _traced_shard, _recorded
