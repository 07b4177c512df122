"""All that names SGLang's internals.

Each layer keeps its stock method, which makes the parameters that a checkpoint loads into. `Method` replaces
what follows. SGLang's own dispatchers move the tokens.
"""

import logging
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.moe import token_dispatcher as dispatchers
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE, FusedMoE
from sglang.srt.layers.moe.moe_runner import runner as runners
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.model_loader import loader
from sglang.srt.utils import is_cpu

from moiety._activation import Activation
from moiety._layer import MoE
from moiety._lora import MAX_RANK
from moiety._quantized import QuantizedWeights
from moiety.serving import _formats
from moiety.serving._adapters import with_adapters
from moiety.serving._engines import SGLANG, Unsupported
from moiety.serving._experts import MAX_WORKSPACE_BYTES, batched, has_fp8_blocks, precision_for
from moiety.serving._parameters import PROJECTIONS, save_unless_packed
from moiety.serving._patching import around, mix_in
from moiety.serving._roster import roster
from moiety.serving._stacked import STACKS, StackedAdapter
from moiety.serving._updates import Updated

_NAME = "moiety"
_logger = logging.getLogger(_NAME)
_built: list[Any] = []  # the layers that no line has named yet


def _fp8(method: Any, layer: Any) -> _formats.Reader:
    if not method.quant_config.is_checkpoint_fp8_serialized:
        raise Unsupported("it is to be quantized as it loads")
    if method.is_fp4_expert or method.use_mxfp8:
        return _formats.microscaled
    return _formats.fp8(method.weight_block_size)


def _compressed_tensors(method: Any, layer: Any) -> _formats.Reader:
    scheme = layer.scheme
    match type(scheme).__name__:
        case "CompressedTensorsWNA16MoE" if scheme.actorder in ("group", "dynamic"):
            raise Unsupported("its weights have act-order")
        case "CompressedTensorsWNA16MoE":
            return _formats.integers(scheme.num_bits, scheme.group_size, transposed=True)
        case "CompressedTensorsW8A8Fp8MoE":
            return _formats.fp8(scheme.weight_block_size)
        case "CompressedTensorsW4A4Nvfp4MoE" | "CompressedTensorsW4A16Nvfp4MoE":
            return _formats.nvfp4
    raise Unsupported(f"Moiety does not read the weights of {type(scheme).__name__}")


def _gptq(method: Any, layer: Any) -> _formats.Reader:
    config = method.quant_config
    if config.desc_act:
        raise Unsupported("its weights have act-order")
    return _formats.integers(config.weight_bits, config.group_size, transposed=True)


# By module and exact name: a subclass may compute something else.
_READERS: dict[tuple[str, str], Callable[[Any, Any], _formats.Reader]] = {
    ("unquant", "UnquantizedFusedMoEMethod"): lambda *_: _formats.plain,
    ("fp8", "Fp8MoEMethod"): _fp8,
    ("compressed_tensors.compressed_tensors", "CompressedTensorsFusedMoEMethod"): _compressed_tensors,
    ("gptq.gptq", "GPTQMarlinMoEMethod"): _gptq,
    ("awq.awq", "AWQMoEMethod"): lambda method, _: _formats.awq(method.quant_config.group_size),
    ("mxfp4", "Mxfp4MoEMethod"): lambda *_: _formats.microscaled,
    ("modelopt_quant", "ModelOptFp8MoEMethod"): lambda *_: _formats.fp8(None),
    ("modelopt_quant", "ModelOptNvFp4FusedMoEMethod"): lambda *_: _formats.nvfp4,
}


def install() -> None:
    for (module, name), reader_of in _READERS.items():
        method = getattr(import_module(f"sglang.srt.layers.quantization.{module}"), name)
        around(method, "create_weights", partial(_create_weights, name, reader_of))
    around(modelopt_quant.ModelOptNvFp4FusedMoEMethod, "__init__", _as_marlin)
    around(FusedMoE, "__init__", _build)
    around(DeepEPMoE, "__init__", _build_for_deepep)
    around(FusedMoEWithLoRA, "__init__", _build_for_lora)
    around(FusedMoEWithLoRA, "set_lora_info", _set_lora_info)
    around(LoRAConfig, "__init__", _configure_adapter)
    around(LoRAAdapter, "_process_weight", _read_factor)
    around(loader, "_initialize_model", _build_model)
    around(loader.ShardedStateLoader, "save_model", save_unless_packed)
    around(loader.RemoteModelLoader, "save_model", save_unless_packed)


def _is_chosen() -> bool:
    """A draft model may have another back end."""
    return bool(moe.get_moe_runner_backend().value == _NAME)


def _as_marlin(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Before Blackwell it refuses every other back end."""
    backend = moe.MoeRunnerBackend.MARLIN if _is_chosen() else moe.get_moe_runner_backend()
    with patch.object(modelopt_quant, "get_moe_runner_backend", lambda: backend):
        stock(*args, **kwargs)


def _build(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_chosen():
        return stock(layer, *args, **kwargs)
    try:
        with SGLANG.checking_names():
            stock(layer, *args, **kwargs)
        if not isinstance(layer.quant_method, Method):
            raise Unsupported(f"Moiety does not read the weights of {type(layer.quant_method).__name__}")
    except Unsupported as reason:
        raise _refusal(layer, reason) from None
    layer.should_fuse_routed_scaling_factor_in_topk = False
    return _built.append(layer)


def _build_model(stock: Callable[..., Any], config: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
    model = stock(config, load_config, *args, **kwargs)
    if _is_chosen():
        with SGLANG.checking_names():
            _complete(model, load_config)
    return model


def _complete(model: torch.nn.Module, load_config: Any) -> None:
    blocks = [(own, part) for own in model.modules() for part in own.children() if isinstance(part, FusedMoE)]
    if not blocks:  # not an error: a draft model or a pipeline's stage may be dense
        _logger.warning("%s", roster(SGLANG.name, {}, {}))
    for block, layer in blocks:
        routers = [part for part in block.children() if isinstance(part, TopK)]
        if layer.top_k is None and len(routers) == 1:
            layer.top_k = routers[0].topk_config.top_k
        # That loader copies another instance's parameters, which are packed, and does nothing after.
        if load_config.load_format == "remote_instance":
            layer.quant_method.process_weights_after_loading(layer)


def _refusal(layer: Any, reason: object) -> Unsupported:
    return Unsupported(f"{_name(layer)} cannot run on Moiety: {reason}. Choose another --moe-runner-backend")


def _name(layer: Any) -> str:
    return str(layer.layer_name or f"layer {layer.layer_id}")


def _build_for_deepep(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    stock(layer, *args, **kwargs)
    if isinstance(layer.quant_method, Method):
        layer.deprecate_flag = True  # or it calls its own kernels, and not the method


def _build_for_lora(stock: Callable[..., None], wrapper: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(layer.quant_method, Method):
        return stock(wrapper, layer, *args, **kwargs)
    with SGLANG.checking_names(), patch.object(runners, "MoeRunner", lambda *_, **__: _AdaptedRunner(layer)):
        return stock(wrapper, layer, *args, **kwargs)


def _set_lora_info(stock: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    stock(wrapper, *args, **kwargs)
    if isinstance(runner := getattr(wrapper, "_lora_runner", None), _AdaptedRunner):
        with SGLANG.checking_names():
            runner.read(wrapper)


def _configure_adapter(stock: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    stock(config, *args, **kwargs)
    if _is_chosen() and config.hf_config.get("target_parameters"):
        config.moiety_stacked = StackedAdapter(config.hf_config)
        config.r = config.lora_alpha = config.moiety_stacked.rank
        if not isinstance(config.target_modules, str):
            config.target_modules = [*(config.target_modules or ()), *STACKS]


def _read_factor(stock: Callable[..., None], adapter: Any, key: str, tensor: Any, *rest: Any) -> None:
    if stacked := getattr(adapter.config, "moiety_stacked", None):
        layer = next((part for part in adapter.base_model.modules() if isinstance(part, FusedMoE)), None)
        is_interleaved = layer is not None and _activation(layer.moe_runner_config).layout == "interleaved"
        key, tensor = stacked.rewritten(key, tensor, is_interleaved)
    stock(adapter, key, tensor, *rest)


class _AdaptedRunner:
    """What SGLang's layer with LoRA calls in place of the method."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def read(self, wrapper: Any) -> None:
        """The gates' A comes before the ups'. SGLang has interleaved their B if the gate has an alpha."""
        layer, a, b = self._layer, wrapper.gate_up_lora_a_weights, wrapper.gate_up_lora_b_weights
        down = wrapper.down_lora_a_weights, wrapper.down_lora_b_weights
        if (rank := down[0].shape[2]) > MAX_RANK:
            raise _refusal(layer, f"the adapters' rank is over {MAX_RANK}")
        up = [(a, b)]
        if a.shape[2] > rank:
            halves = (b[:, :, 0::2], b[:, :, 1::2]) if wrapper._uses_interleaved_gate_up else b.chunk(2, 2)
            up = list(zip(a.split(rank, 2), halves, strict=True))
        self._experts = with_adapters(layer.quant_method.moiety_experts, up, down)
        _prepare(self._experts, layer)

    def run(self, dispatch_output: Any, quant_info: Any, lora_info: Any) -> Any:
        """Rows past the batch's tokens are padding."""
        adapters, rows = lora_info.token_lora_mapping, len(dispatch_output.hidden_states)
        if len(adapters) != rows:
            adapters = torch.nn.functional.pad(adapters, (0, rows - len(adapters)), value=-1)
        return _standard(self._experts, self._layer, dispatch_output, adapters)


def _check(layer: Any) -> None:
    offload, dispatcher = context.get_exec().offload, moe.get_moe_a2a_backend().value
    has_lora = context.get_lora().enable_lora or context.get_lora().lora_paths
    for applies, reason in (
        (has_lora and dispatcher != "none", f"LoRA is enabled, and {dispatcher} moves the tokens"),
        (layer.moe_runner_config.no_combine, "the model combines the experts' outputs itself"),
        (dispatcher not in ("none", "deepep"), f"it uses {dispatcher}"),
        (moe.is_sbo_enabled(), "single-batch overlap is enabled"),
        (offload.cpu_offload_gb or offload.offload_group_size > 0, "weights are offloaded"),
        (context.get_parallel().dwdp_size > 1, "ranks fetch each other's weights"),
    ):
        if applies:
            raise Unsupported(reason)


def _activation(config: Any) -> Activation:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    match config.activation, config.is_gated:
        case "silu", True if alpha is not None:
            layout = "interleaved" if config.gate_up_interleaved else "gate_up"
            beta = 1.0 if config.gemm1_beta is None else config.gemm1_beta
            return Activation("swiglu", alpha=alpha, beta=beta, limit=limit, layout=layout)
        case "silu", True if limit is not None:
            return Activation("swiglu_step", limit=limit)
        case "silu", True:
            return Activation("swiglu", limit=config.swiglu_limit)
        case "situ", True if limit is not None:
            return Activation("situ", alpha=alpha, beta=limit)
        case "gelu" | "gelu_tanh" as name, True:
            return Activation(name.replace("gelu", "geglu"))
        case "silu" | "gelu" | "relu2" as name, False:
            return Activation(name)
    raise Unsupported(f"Moiety lacks its activation, {config.activation}")


def _create_weights(
    name: str, reader_of: Any, stock: Callable[..., None], method: Any, layer: Any, **sizes: Any
) -> None:
    if not _is_chosen() or type(method).__name__ != name or layer.quant_method is not method:
        return stock(method, layer, **sizes)
    _check(layer)
    reader = reader_of(method, layer)
    if reader is _formats.microscaled:
        width = sizes["intermediate_size_per_partition"]
        if layer.quant_config.get_name() == "mxfp4":  # gpt-oss gives each rank whole blocks of its width
            sizes["intermediate_size_per_partition"] += -width % _formats.MICRO_BLOCK
        else:
            _formats.check_groups(width, _formats.MICRO_BLOCK)
    projections = [Updated(layer, projection, reader) for projection in PROJECTIONS]
    stock_loader = sizes["weight_loader"]

    def load(
        param: Any, loaded_weight: Any, weight_name: str, shard_id: Any, *args: Any, **kwargs: Any
    ) -> Any:
        write = partial(stock_loader, param, loaded_weight, weight_name, shard_id, *args, **kwargs)
        for projection in projections:
            write = partial(projection.write, param, (shard_id, *args, *kwargs.values()), write)
        return write()

    stock(method, layer, **sizes | {"weight_loader": load})
    mix_in(Method, method)
    method.moiety_projections, method.load_up_proj_weight_first = projections, False
    method.moiety_activation = _activation(layer.moe_runner_config)
    return None


class Method(FusedMoEMethodBase):
    moiety_projections: list[Updated]
    moiety_activation: Activation
    moiety_experts: MoE | None = None
    load_up_proj_weight_first = False

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def get_moe_runner_backend(self, layer: Any) -> Any:
        return moe.resolve_moe_runner_backend(_NAME)

    def get_moe_quant_info(self, layer: Any, runner_backend: Any) -> Any:
        """With LoRA, SGLang takes the device of its graphs' buffers from it."""
        return SimpleNamespace(w13_weight=max(layer.parameters(), key=torch.numel))

    def restore_weights_before_loading(self, layer: Any) -> None:
        """`Updated` makes room when it is needed."""

    def process_weights_after_loading(self, layer: Any) -> None:
        w1, w2 = (projection.finish() for projection in self.moiety_projections)
        if self.moiety_experts is None:
            with SGLANG.checking_names():
                self._start(layer, w1, w2)
        if _built and layer is _built[-1]:
            ours = {_name(each): own for each in _built if (own := each.quant_method.moiety_experts)}
            _logger.info("%s", roster(SGLANG.name, ours, {}))
            _built.clear()

    def _start(self, layer: Any, w1: torch.Tensor | QuantizedWeights, w2: Any) -> None:
        if layer.top_k is None:
            raise _refusal(layer, "the model does not give its top-k")
        self.moiety_experts = MoE(
            w1,
            w2,
            layer.top_k,
            activation=self.moiety_activation,
            bias1=layer.w13_weight_bias if layer.with_bias else None,
            bias2=layer.w2_weight_bias if layer.with_bias else None,
            weight_on_input=layer.moe_runner_config.apply_router_weight_on_input,
            num_experts=layer.num_experts,  # but the ids that come are local
            tensor_parallel=(layer.moe_tp_rank, layer.moe_tp_size),
            batch_invariant=context.get_exec().deterministic.enable_deterministic_inference,
            max_workspace_bytes=MAX_WORKSPACE_BYTES,
            dtype=layer.params_dtype,
            precision=precision_for(w1),
        )
        _prepare(self.moiety_experts, layer)
        layer.dispatcher.set_quant_config(
            {
                "dispatcher_output_dtype": "bf16",
                "low_latency_dispatcher_output_dtype": "fp8" if has_fp8_blocks(w1) else "bf16",
            }
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        experts, sent = self.moiety_experts, dispatch_output
        if experts is None:
            raise _refusal(layer, "its loader skips the step that follows loading")
        x, x_scale = sent.hidden_states, sent.hidden_states_scale
        if isinstance(sent, dispatchers.DeepEPLLDispatchOutput):
            out = torch.empty(x.shape, dtype=layer.params_dtype, device=x.device)
            batched(experts, x, sent.masked_m, x_scale, out)
            return dispatchers.DeepEPLLCombineInput(out, sent.topk_ids, sent.topk_weights)
        if isinstance(sent, dispatchers.DeepEPNormalDispatchOutput):
            out = experts(x, ids=sent.topk_ids, weights=sent.topk_weights, x_scale=x_scale)
            return dispatchers.DeepEPNormalCombineInput(out, sent.topk_ids, sent.topk_weights)
        return _standard(experts, layer, sent)


def _prepare(experts: MoE, layer: Any) -> None:
    schedule = context.get_schedule()
    own_tokens = max(schedule.chunked_prefill_size or 0, schedule.max_prefill_tokens)
    experts.prepare(own_tokens * layer.moe_ep_size * layer.moe_tp_size)


def _standard(experts: MoE, layer: Any, sent: Any, adapters: torch.Tensor | None = None) -> Any:
    """For tokens that no dispatcher has moved."""
    x, config = sent.hidden_states, layer.moe_runner_config
    if not len(x):  # its ids then lack the column of a fused shared expert
        return dispatchers.StandardCombineInput(torch.empty_like(x))
    ids, weights = sent.topk_output.topk_ids, sent.topk_output.topk_weights.float()
    # With DeepEP, and with SGLang's engine for the CPU, the model applies it.
    if config.routed_scaling_factor not in (None, 1) and not is_cpu():
        weights = weights * config.routed_scaling_factor
    # Never into x, though the model may allow it: its shared expert may still be reading x on another stream.
    return dispatchers.StandardCombineInput(experts(x, ids=ids, weights=weights, adapters=adapters))
