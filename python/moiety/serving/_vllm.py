"""All that names vLLM's internals.

Each layer keeps its stock method, which makes the parameters that a checkpoint loads into. `Method` replaces
what follows. vLLM's own dispatchers move the tokens, around `Experts`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.lora.layers import fused_moe as lora_layers
from vllm.lora.layers.replicated_linear import ReplicatedLinearWithLoRA
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducing
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod
from vllm.model_executor.model_loader import BaseModelLoader, ShardedStateLoader, TensorizerLoader
from vllm.v1.worker.workspace import current_workspace_manager

from moiety import _native
from moiety._activation import Activation
from moiety._layer import MoE, SharedExpert
from moiety._lora import MAX_RANK
from moiety.serving import _formats, _padding
from moiety.serving._adapters import in_engines_names, with_adapters
from moiety.serving._engines import VLLM, Unsupported
from moiety.serving._experts import MAX_WORKSPACE_BYTES, batched, has_fp8_blocks, precision_for
from moiety.serving._parameters import PROJECTIONS, adopt, loaded, save_unless_packed
from moiety.serving._patching import around, mix_in
from moiety.serving._roster import roster

_logger = init_logger("vllm.moiety")

# By exact name, here and below: a subclass may compute something else.
_READERS: dict[str, Callable[[Any], _formats.Reader]] = {
    "UnquantizedFusedMoEMethod": lambda _: _formats.plain,
    "Fp8MoEMethod": lambda method: _formats.fp8(method.moe_block_shape),
    "ModelOptFp8MoEMethod": lambda _: _formats.fp8(None),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method: _formats.fp8(method.weight_block_size),
    "CompressedTensorsWNA16MoEMethod": lambda method: _formats.integers(method.num_bits, method.group_size),
    "AutoGPTQMoEMethod": lambda method: _formats.integers(
        method.quant_config.weight_bits, method.quant_config.group_size, transposed=True
    ),
    "AutoAWQMoEMethod": lambda method: _formats.awq(method.quant_config.group_size),
    "GptOssMxfp4MoEMethod": lambda _: _formats.microscaled,
    "Mxfp4MoEMethod": lambda _: _formats.microscaled,
    "PackedMxfp4MoEMethod": lambda _: _formats.microscaled,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: _formats.microscaled,
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda _: _formats.microscaled,
    "CompressedTensorsW8A8Mxfp8MoEMethod": lambda _: _formats.microscaled,
    "ModelOptMxFp8FusedMoE": lambda _: _formats.microscaled,
    "ModelOptNvFp4FusedMoE": lambda _: _formats.nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: _formats.nvfp4,
}
_LAYERS = "RoutedExperts", "GptOssRoutedExperts", "DbrxExperts", "TransformersRoutedExperts"
_DISPATCHERS = "allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "nixl_ep"
_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"
_SHARED_EXPERTS = "Qwen2MoeMLP", "Qwen3MoeMLP", "DeepseekV2MLP", "Glm4MoeMLP"

# Those methods' constructors search for a stock kernel, and raise if there is none. These answer instead.
_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
_NO_KERNEL = None, mk.FusedMoEExpertsModular
_SEARCHES: list[tuple[str, str, object]] = [
    ("fused_moe.unquantized_fused_moe_method", "select_unquantized_moe_backend", _NO_KERNEL),
    ("quantization.fp8", "select_fp8_moe_backend", _NO_KERNEL),
    ("quantization.modelopt", "select_fp8_moe_backend", _NO_KERNEL),
    ("quantization.modelopt", "select_nvfp4_moe_backend", _NO_KERNEL),
    ("quantization.modelopt", "select_mxfp8_moe_backend", _NO_KERNEL),
    ("quantization.mxfp4", "select_mxfp4_moe_backend", _NO_KERNEL),
    ("quantization.mxfp4", "select_deepseek_v4_mxfp4_moe_backend", _NO_KERNEL),
    ("quantization.auto_gptq", "select_wna16_moe_backend", _NO_KERNEL),
    ("quantization.auto_awq", "select_wna16_moe_backend", _NO_KERNEL),
    (f"{_COMPRESSED}w8a8_fp8", "select_fp8_moe_backend", _NO_KERNEL),
    (f"{_COMPRESSED}w8a8_mxfp8", "select_mxfp8_moe_backend", _NO_KERNEL),
    (f"{_COMPRESSED}w4a4_nvfp4", "select_nvfp4_moe_backend", _NO_KERNEL),
    # Only as Marlin does it take scales for whole rows.
    (f"{_COMPRESSED}wna16", "select_wna16_moe_backend", (WNA16MoEBackend.MARLIN, _NO_KERNEL[1])),
    (f"{_COMPRESSED}wna16", "check_moe_marlin_supports_config", True),
]


def install() -> None:
    around(RoutedExperts, "_get_quant_method", _choose_method)
    around(RoutedExperts, "_replace_quant_method", _replace_method)
    around(lora_layers, "_get_lora_device", _lora_device)
    around(LoRAModelManager, "_create_lora_modules", _wrap_for_adapters)
    around(LoRAModelManager, "_create_merged_loras_inplace", _match_adapter)
    around(ShardedStateLoader, "save_model", save_unless_packed)
    around(TensorizerLoader, "save_model", save_unless_packed)
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            around(loader, "load_model", _load_model)
    # These variables key the cache of compiled models, whose graphs differ with the plug-in.
    envs.environment_variables["MOIETY_SERVE"] = _native.version


def _choose_method(stock: Callable[..., Any], layer: Any, *args: Any) -> Any:
    with VLLM.checking_names():
        try:
            _check(layer)
            activation = _activation(layer.moe_config)
            with _without_stock_kernels():
                method = stock(layer, *args)
            if (name := type(method).__name__) not in _READERS:
                raise Unsupported(f"Moiety does not read the weights of {name}")
            method.moiety_reader, method.moiety_activation = _READERS[name](method), activation
            mix_in(Method, method)
            return method
        except Unsupported as reason:
            layer.moiety_refusal = str(reason)
    return stock(layer, *args)


def _replace_method(stock: Callable[..., None], layer: Any, method: Any) -> None:
    """For LoRA, vLLM would call the same kernel through a method that knows only unpacked weights."""
    own = layer.quant_method
    if not (isinstance(own, Method) and method.moe_kernel is own.moe_kernel):
        stock(layer, method)


def _lora_device(stock: Callable[..., Any], runner: Any) -> Any:
    """vLLM looks for the checkpoint's parameters, which packing has replaced."""
    method = runner.routed_experts.quant_method
    if not isinstance(method, Method):
        return stock(runner)
    return torch.device(method.moe_kernel.fused_experts.layer.w2.device)


def _wrap_for_adapters(stock: Callable[..., None], manager: Any) -> None:
    """A block holds its gates twice. vLLM adapts them in one place, and calls them from the other."""
    stock(manager)
    adapted = {
        each.base_layer: each
        for each in manager.modules.values()
        if isinstance(each, ReplicatedLinearWithLoRA)
    }
    for owner in list(manager.model.modules()):
        for name, part in list(owner.named_children()):
            if adapted.get(part, owner) is not owner:
                setattr(owner, name, adapted[part])


def _match_adapter(stock: Callable[..., None], manager: Any, adapter: Any) -> None:
    """vLLM passes over, in silence, the parts of an adapter that no module of its own is named for."""
    adapter.loras = in_engines_names(adapter.loras, manager.modules)
    manager._validate_moe_lora_format(adapter)  # again, now that it can find the experts
    stock(manager, adapter)


@contextmanager
def _without_stock_kernels() -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, answer in _SEARCHES:
            owner = import_module(f"vllm.model_executor.layers.{module}")
            stack.enter_context(patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        yield


def _check(layer: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    dispatches = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    for applies, reason in (
        (type(layer).__name__ not in _LAYERS, f"the model has experts of its own, {type(layer).__name__}"),
        (
            torch.device(moe.device).type not in ("cpu", "cuda") or torch.version.hip,
            "the device is not NVIDIA's",
        ),
        (moe.moe_backend != "auto", f"--moe-backend asks for {moe.moe_backend}"),
        (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "weights are offloaded"),
        (config.parallel_config.enable_elastic_ep, "elastic expert parallelism is enabled"),
        (dispatches and parallel.all2all_backend not in _DISPATCHERS, f"it uses {parallel.all2all_backend}"),
        *(_limits_of_lora(config.lora_config, moe) if moe.is_lora_enabled else ()),
    ):
        if applies:
            raise Unsupported(reason)


def _limits_of_lora(lora: Any, moe: Any) -> list[tuple[bool, str]]:
    return [
        (max(moe.dp_size, moe.pcp_size, moe.sp_size) > 1, "LoRA is enabled, and ranks exchange tokens"),
        (lora.fully_sharded_loras and moe.tp_size > 1, "the adapters are fully sharded"),
        (lora.max_lora_rank > MAX_RANK, f"--max-lora-rank is over {MAX_RANK}"),
        (lora.lora_dtype != moe.in_dtype, "--lora-dtype is not the model's"),
    ]


def _activation(moe: Any) -> Activation:
    match moe.activation.value:
        case "silu":
            return Activation("swiglu", limit=moe.swiglu_limit)
        case "swigluoai":
            return Activation("swiglu", alpha=1.702, beta=1.0, limit=7.0, layout="interleaved")
        case "swigluoai_uninterleave":
            return Activation("swiglu", alpha=moe.swiglu_alpha, beta=moe.swiglu_beta, limit=moe.swiglu_limit)
        case "swiglustep":
            return Activation("swiglu_step", limit=moe.swiglu_limit)
        case "situ" if moe.activation_situ_linear_beta is not None:
            return Activation("situ", alpha=moe.activation_situ_beta, beta=moe.activation_situ_linear_beta)
        case "gelu" | "gelu_tanh" as name:
            return Activation(name.replace("gelu", "geglu"))
        case "silu_no_mul" | "gelu_no_mul" | "gelu_tanh_no_mul" | "relu2_no_mul" as name:
            return Activation(name.removesuffix("_no_mul"))
    raise Unsupported(f"Moiety lacks its activation, {moe.activation.value}")


class Method(FusedMoEMethodBase):
    moiety_reader: _formats.Reader
    moiety_activation: Activation
    moiety_block: "Block | None" = None
    supports_eplb = True
    supports_pre_processed_weights = False

    @property
    def is_monolithic(self) -> bool:
        return self.moiety_block is not None

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """gpt-oss gives each rank whole blocks of its width. The stock kernels' padding is not needed."""
        hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)
        return hidden, width + (
            -width % _formats.MICRO_BLOCK if isinstance(self, GptOssMxfp4MoEMethod) else 0
        )

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload runs this on fresh parameters, and then copies them into those of the first load."""
        weights = []
        for projection in PROJECTIONS:
            if any(parameter.ndim == 3 for parameter in loaded(layer, projection).values()):
                held, needless = adopt(layer, projection, self.moiety_reader)
                weights.append(held)
                for name in needless:
                    delattr(layer, name)
        if self.moe_kernel is None:
            with VLLM.checking_names():
                self._make_kernel(layer, *weights)

    def _make_kernel(self, layer: Any, w1: Any, w2: Any) -> None:
        moe = self.moe
        has_bias = moe.has_bias or bool(layer._loaded_expert_biases)  # GPTQ makes zeros in any case
        experts = MoE(
            w1,
            w2,
            moe.experts_per_token,
            activation=self.moiety_activation,
            bias1=layer.w13_bias if has_bias else None,
            bias2=layer.w2_bias if has_bias else None,
            num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            expert_parallel=(0, 1),  # every rank adds its own slice of a shared expert
            tensor_parallel=(moe.tp_rank, moe.tp_size),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            max_workspace_bytes=MAX_WORKSPACE_BYTES,
            dtype=moe.in_dtype,
            precision=precision_for(w1),
        )
        # It tells the dispatcher how to send x. The low-latency ones quantize it as they do.
        self.moe_quant_config = FusedMoEQuantConfig.make()
        if has_fp8_blocks(w1) and (moe.use_deepep_ll_kernels or moe.use_nixl_ep_kernels):
            self.moe_quant_config = FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
        dispatcher = maybe_make_prepare_finalize(
            moe, self.moe_quant_config, layer._expert_routing_tables(), allow_new_interface=True
        )
        is_batched = dispatcher.activation_format == mk.FusedMoEActivationFormat.BatchedExperts
        kind = BatchedExperts if is_batched else Experts
        self.moe_kernel = mk.FusedMoEKernel(dispatcher, kind(experts, moe, self.moe_quant_config, dispatcher))

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, **shared: Any) -> Any:
        experts = self.moe_kernel.fused_experts.layer
        return self.moe_kernel.apply(
            x,
            experts.w1,
            experts.w2,
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            **shared,
        )

    def apply_monolithic(self, layer: Any, x: Any, router_logits: Any, input_ids: Any = None) -> Any:
        assert self.moiety_block is not None
        return self.moiety_block(x, router_logits)


class _Experts(mk.FusedMoEExpertsModular):
    # Only the search for a stock kernel asks these.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def __init__(self, layer: MoE, moe: Any, quant_config: Any, dispatcher: Any) -> None:
        capacity, ranks = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
        is_batched = self.activation_format() == mk.FusedMoEActivationFormat.BatchedExperts
        super().__init__(moe, quant_config, *((capacity, ranks) if is_batched else ()))
        self.layer = layer
        self.max_tokens = moe.max_num_tokens * ranks * moe.pcp_size


class Experts(LoRAExpertsMixin, _Experts):
    """For tokens [T,H] with their ids."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reducing.TopKWeightAndReduceNoOP()

    def set_lora_context(self, context: Any) -> None:
        super().set_lora_context(context)
        up = list(zip(context.w13_lora_a_stacked, context.w13_lora_b_stacked, strict=True))
        down = context.w2_lora_a_stacked[0], context.w2_lora_b_stacked[0]
        self.layer = with_adapters(self.layer, up, down)
        self.workspace_bytes = self.layer.prepare(self.max_tokens)

    @cached_property
    def workspace_bytes(self) -> int:
        """Asking compiles every kernel. All batches ask for the most, since it cannot grow after warm-up."""
        return self.layer.prepare(self.max_tokens)

    def workspace_shapes(self, tokens: int, rows: int, hidden: int, *_: Any) -> Any:
        """The first may share memory with the output."""
        return (0,), (-(-self.workspace_bytes // self.moe_config.in_dtype.itemsize),), (tokens, hidden)

    def apply(
        self, *, output: Any, hidden_states: Any, topk_ids: Any, topk_weights: Any, **call: Any
    ) -> None:
        # The dispatcher has multiplied x by them.
        weights = torch.ones_like(topk_weights) if call["apply_router_weight_on_input"] else topk_weights
        workspace = call["workspace2"].view(torch.uint8)
        adapters = self._adapters(len(hidden_states))
        self.run(
            hidden_states, workspace, ids=topk_ids, weights=weights.float(), adapters=adapters, out=output
        )

    def _adapters(self, tokens: int) -> Any:
        """Each token's slot. The copy for vLLM's own kernels is stale in a batch that has no adapter."""
        context = self._lora_context
        return None if context is None else context.punica_wrapper._token_lora_indices[:tokens]

    def run(self, x: torch.Tensor, workspace: torch.Tensor | None, **call: Any) -> torch.Tensor:
        """A model may bring more rows than the scheduler has tokens."""
        return self.layer(x, workspace=workspace if len(x) <= self.max_tokens else None, **call)


class BatchedExperts(_Experts):
    """For a low-latency dispatcher's rows [E,C,H]. C is fixed, so the warm-up compiles the only kernels."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return reducing.TopKWeightAndReduceDelegate()

    def workspace_shapes(self, capacity: int, rows: int, hidden: int, *_: Any) -> Any:
        return (0,), (0,), (self.moe_config.num_local_experts, capacity, hidden)

    def apply(self, *, output: Any, hidden_states: Any, a1q_scale: Any, **call: Any) -> None:
        batched(self.layer, hidden_states, call["expert_tokens_meta"].expert_num_tokens, a1q_scale, output)


class Block:
    """Routing, the experts, and where it can the router's weight and the shared expert, as one call."""

    def __init__(self, runner: Any, config: Any) -> None:
        """A fused part is hidden from the runner's code. It stays its child, so no parameter loses a name."""
        self._experts: Experts = runner.routed_experts.quant_method.moe_kernel.fused_experts
        settings = _routing(runner.router)
        if _is_plain(runner.gate, runner.moe_config):
            settings |= {"router_weight": runner.gate.weight, "router_bias": runner.gate.bias}
            vars(runner)["gate"] = None
        if shared := _shared_expert(runner, self._experts.layer):
            settings |= {"shared": shared, "scale": settings["scale"] * runner.routed_scaling_factor}
            vars(runner).update(routed_scaling_factor=1.0, _shared_experts=None)
            runner._forward_entry = runner._select_forward()
        self._experts.layer = dataclasses.replace(self._experts.layer, **settings)
        # With this switch off, vLLM leaves its mask of the padding stale.
        sizes = config.compilation_config.cudagraph_capture_sizes if envs.VLLM_MOE_SKIP_PADDING else None
        moe = runner.moe_config
        self._masked = _padding.costly_sizes(sizes or (), moe.num_experts, moe.experts_per_token)

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scratch = (self._experts.workspace_bytes,), torch.uint8
        workspace = current_workspace_manager().get_simultaneous(scratch)[0] if x.is_cuda else None
        is_padding = get_forward_context().is_padding if len(x) in self._masked else None
        if self._experts.layer.router_weight is None:
            return self._experts.run(x, workspace, logits=_padding.like_the_first(logits, is_padding))
        return self._experts.run(_padding.like_the_first(x, is_padding), workspace)


def _can_route(runner: Any, config: Any) -> bool:
    moe, router = runner.moe_config, runner.router
    own_rule = ("custom_routing_function", "_hash_indices_table", "bias_vl", "eplb_state")
    return (
        type(runner) is MoERunner
        and type(router).__name__ in _ROUTERS
        and all(getattr(router, name, None) is None for name in own_rule)
        and not moe.is_lora_enabled  # the router and the shared expert may get adapters of their own
        and moe.dp_size == moe.pcp_size == moe.sp_size == 1
        and moe.num_experts % _routing(router)["groups"] == 0
        and not runner.expert_map_manager.num_fused_shared_experts
        and not runner.routed_experts.apply_router_weight_on_input
        and not config.aux_output_config.enable_return_routed_experts
    )


def _routing(router: Any) -> dict[str, Any]:
    is_grouped = getattr(router, "use_grouped_topk", hasattr(router, "num_expert_group"))
    return {
        "score": router.scoring_func.replace("sqrtsoftplus", "sqrt_softplus"),
        "renormalize": bool(router.renormalize),
        "selection_bias": getattr(router, "e_score_correction_bias", None),
        "groups": router.num_expert_group if is_grouped else 1,
        "top_groups": router.topk_group if is_grouped else 1,
        "scale": getattr(router, "routed_scaling_factor", 1.0),
    }


def _is_plain(linear: Any, moe: Any) -> bool:
    """Whether it computes `x @ weight.T + bias` and returns a pair."""
    kinds = "GateLinear", "ReplicatedLinear", "MergedColumnParallelLinear", "RowParallelLinear"
    return (
        type(linear).__name__ in kinds
        and type(linear.quant_method).__name__ == "UnquantizedLinearMethod"
        and linear.return_bias
        and not linear.skip_bias_add
        and moe.hidden_dim in linear.weight.shape  # the CPU's kernels may have taken it
    )


def _shared_expert(runner: Any, experts: MoE) -> SharedExpert | None:
    mlp = runner.shared_experts and runner.shared_experts._layer
    if type(mlp).__name__ not in _SHARED_EXPERTS:
        return None
    gate = getattr(mlp, "expert_gate", None)
    linears = [mlp.gate_up_proj, mlp.down_proj, *filter(None, [gate])]
    # In float16, a model divides its shared expert by the factor and undoes that later.
    is_rescaled = runner.routed_scaling_factor != 1 and experts.dtype == torch.float16
    if (
        experts.activation != Activation("swiglu")
        or not all(_is_plain(linear, runner.moe_config) for linear in linears)
        or mlp.down_proj.reduce_results
        or is_rescaled
        or runner.routed_input_transform is not None
        or runner.routed_output_transform is not None
    ):
        return None
    return SharedExpert(mlp.gate_up_proj.weight, mlp.down_proj.weight, gate=gate and gate.weight[0])


def _load_model(stock: Callable[..., Any], loader: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    model = stock(loader, vllm_config, *args, **kwargs)
    with VLLM.checking_names():
        start(model, vllm_config)
    return model


def start(model: torch.nn.Module, config: Any) -> None:
    """Fuses the blocks of a loaded model, compiles their kernels, and says what runs where."""
    for runner in model.modules():
        method = runner.routed_experts.quant_method if isinstance(runner, MoERunner) else None
        if isinstance(method, Method) and not method.is_monolithic and _can_route(runner, config):
            method.moiety_block = Block(runner, config)
    ours, refused = {}, {}
    for layer in model.modules():
        if isinstance(layer, RoutedExperts) and isinstance(layer.quant_method, Method):
            experts = layer.quant_method.moe_kernel.fused_experts
            ours[layer.layer_name] = experts.layer
            if isinstance(experts, Experts):
                _ = experts.workspace_bytes
        elif isinstance(layer, RoutedExperts):
            refused[layer.layer_name] = getattr(layer, "moiety_refusal", "the model chooses its own kernels")
    (_logger.info if ours and not refused else _logger.warning)("%s", roster(VLLM.name, ours, refused))
