"""The plug-ins for vLLM and SGLang, which call these two functions as they start.

An engine does so whether or not it is to use Moiety. So nothing more is imported until it is asked for.
"""

import os
from functools import cache
from importlib import import_module

from moiety.serving._engines import SGLANG, VLLM, Engine

__all__ = ["register_sglang", "register_vllm"]


def register_vllm() -> None:
    """With MOIETY_SERVE=1, the models that vLLM builds from now on run their experts on Moiety."""
    setting = os.environ.get("MOIETY_SERVE") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"MOIETY_SERVE is {setting!r}; expected 0 or 1")
    if setting == "1":
        _install(VLLM)


@cache
def register_sglang() -> None:
    """Adds the choice `--moe-runner-backend moiety`."""
    with SGLANG.checking_names():
        from sglang.srt.arg_groups.choices import add_mxfp8_moe_runner_backend_choices
        from sglang.srt.layers.moe import utils
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
        from sglang.srt.server_args import add_moe_runner_backend_choices

        utils.register_moe_runner_backend_name("moiety")
        HookRegistry.register(f"{utils.__name__}.resolve_moe_runner_backend", _on_lookup, HookType.BEFORE)
        add_moe_runner_backend_choices(["moiety"])
        add_mxfp8_moe_runner_backend_choices(["moiety"])  # or SGLang replaces the choice for such weights


def _on_lookup(backend: object) -> None:
    if backend == "moiety":
        _install(SGLANG)


@cache
def _install(engine: Engine) -> None:
    engine.require_supported()
    with engine.checking_names():
        import_module(f"moiety.serving._{engine.package}").install()
