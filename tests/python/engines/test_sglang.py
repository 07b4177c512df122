"""SGLang's FusedMoE layer on the CPU. Its server does not start without its compiled operators."""

import argparse
import logging
from contextlib import contextmanager
from types import SimpleNamespace

import models
import pytest
import torch
import transformers
from sglang.srt import plugins
from sglang.srt.arg_groups import overrides
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.moe import token_dispatcher as dispatchers
from sglang.srt.layers.moe import utils as moe
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE, FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.gptq.gptq import GPTQMarlinConfig
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs
from support import oracle, stored
from support.compare import assert_close, assert_layer_close, raises, relative_error
from support.formats import E4M3, spread

import moiety
from moiety.serving._engines import Unsupported

NAME = "model.layers.0.mlp.experts"
CPU = torch.device("cpu")
SHARDS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}


@pytest.fixture(scope="module", autouse=True)
def loaded_plugins(installed):
    plugins.load_plugins()
    with pytest.MonkeyPatch.context() as patch:  # each of these needs a GPU, and none is of the experts
        patch.setattr(modelopt_quant, "swizzle_blockscale", torch.clone)
        patch.setattr(dispatchers.standard, "get_device", lambda: "cpu")
        patch.setattr(CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True)
        patch.setattr(awq, "verify_marlin_supported", lambda *_, **__: None)
        yield


@contextmanager
def server(by_width=(0, 1), by_experts=(0, 1), **settings):
    """As one rank's scheduler has it."""
    (tp_rank, tp_size), (ep_rank, ep_size) = by_width, by_experts
    ranks = tp_size * ep_size
    settings = {
        "moe_runner_backend": "moiety",
        "max_prefill_tokens": 64,
        "chunked_prefill_size": 64,
    } | settings
    with (
        get_context().override_server_args(**settings),
        get_parallel().override(
            tp_size=ranks,
            tp_rank=ep_rank * tp_size + tp_rank,
            attn_tp_size=ranks,
            moe_tp_size=tp_size,
            moe_tp_rank=tp_rank,
            moe_ep_size=ep_size,
            moe_ep_rank=ep_rank,
            tp_group=None,
        ),
        torch.no_grad(),
    ):
        moe.initialize_moe_config()
        yield


def quantization(format):
    config = stored.IN_SGLANG[format].config
    if config is None:
        return None
    kinds = {"fp8": Fp8Config, "mxfp8": Fp8Config, "gptq": GPTQMarlinConfig, "awq": awq.AWQMarlinConfig}
    kinds |= {"compressed-tensors": CompressedTensorsConfig}
    kinds |= {
        "modelopt": modelopt_quant.ModelOptFp4Config if "fp4" in format else modelopt_quant.ModelOptFp8Config
    }
    return kinds[config["quant_method"]].from_config(config | {"packed_modules_mapping": {}})


def built(kind=FusedMoE, **settings):
    sizes = {"num_experts": stored.EXPERTS, "hidden_size": stored.HIDDEN, "intermediate_size": stored.WIDTH}
    usual = {"layer_id": 0, "top_k": stored.TOP_K, "params_dtype": torch.bfloat16, "prefix": NAME}
    return kind(**sizes | usual | settings)


def write(layer, tensors):
    """As a model's `load_weights` does."""
    for name, tensor in tensors.items():
        expert, projection, part = name.split(".")
        prefix, shard = SHARDS[projection]
        parameter = getattr(layer, name := f"{prefix}_{part}")
        tensor = tensor.T if part == "weight_zero_point" else tensor  # the only order that SGLang loads
        parameter.weight_loader(parameter, tensor, f"{NAME}.{name}", shard_id=shard, expert_id=int(expert))


def loaded(experts, format="plain", **settings):
    layer = built(quant_config=quantization(format), **settings)
    write(layer, experts.tensors)
    DefaultModelLoader.postprocess_weights(layer, CPU)
    return layer


def batch(dtype=torch.bfloat16):
    return torch.randn(9, stored.HIDDEN).to(dtype), *stored.routing(9)


def call(layer, x, ids, weights):
    """A model's shared expert may be reading x on another stream."""
    before = x.clone()
    out = layer(x, StandardTopKOutput(weights, ids, None))
    assert torch.equal(x, before)
    return out


HALVES = {"by_width": [{"by_width": (rank, 2)} for rank in range(2)]}
HALVES |= {"by_experts": [{"by_experts": (rank, 2)} for rank in range(2)]}


def test_the_command_line_takes_the_back_end():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert (
        parser.parse_args(["--model-path=m", "--moe-runner-backend", "moiety"]).moe_runner_backend == "moiety"
    )


def test_mxfp8_keeps_the_back_end():
    view = SimpleNamespace(quantization="mxfp8", moe_runner_backend="moiety", moe_a2a_backend="none")
    assert overrides._moe_runner_backend_quant_constraints(view) == {}


def test_another_back_end_is_left_alone():
    with server():
        pass  # which has installed the plug-in
    with server(moe_runner_backend="triton"):
        layer = built()
    assert type(layer.quant_method).__module__.startswith("sglang")
    assert layer.runner_backend.is_triton()


def test_float32_is_exact_and_the_layers_are_named(caplog):
    experts, (x, ids, weights) = stored.experts("plain"), batch(torch.float32)
    with server(), caplog.at_level(logging.INFO, "moiety"):
        layer = loaded(experts, params_dtype=torch.float32, routed_scaling_factor=2.5)
        assert relative_error(call(layer, x, ids, weights), 2.5 * experts(x, ids, weights)) < 1e-6
    assert caplog.messages == [f"Moiety {moiety.__version__} runs 1 of 1 MoE layers: {NAME} (float32)"]


class Model(torch.nn.Module):
    """Its config is what makes its parts."""

    def __init__(self, config, quant_config):
        super().__init__()
        self.mlp = torch.nn.ModuleDict(config())


def initialized(parts, load_format="auto"):
    """As each of SGLang's loaders begins."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "get_model_architecture", lambda _: (Model, "Model"))
        return loader._initialize_model(SimpleNamespace(hf_config=parts), LoadConfig(load_format))


def test_a_model_may_tell_only_its_router_the_top_k():
    """As Llama 4, OLMoE and Hunyuan do."""
    experts, given = stored.experts("plain"), batch()
    with server():
        model = initialized(lambda: {"topk": TopK(stored.TOP_K, layer_id=0), "experts": built(top_k=None)})
        write(model.mlp.experts, experts.tensors)
        DefaultModelLoader.postprocess_weights(model, CPU)
        assert_layer_close(call(model.mlp.experts, *given), experts(*given))


def test_a_model_without_the_layer_is_warned_of(caplog):
    """DBRX, for one, calls Triton itself."""
    with server(moe_runner_backend="triton"):
        initialized(dict)
    assert not [message for message in caplog.messages if "Moiety" in message]
    with server():
        initialized(dict)
    assert "runs nothing: this model has none of SGLang's MoE layers" in caplog.messages[-1]


@pytest.mark.parametrize("format", ["plain", "w4a16"])
def test_a_running_instance_is_copied_parameter_by_parameter(format):
    experts, given = stored.experts(format), batch()
    with server():
        seed = loaded(experts, format)
        model = initialized(lambda: {"experts": built(quant_config=quantization(format))}, "remote_instance")
        for own, sent in zip(model.parameters(), seed.parameters(), strict=True):
            own.copy_(sent)
        assert_layer_close(call(model.mlp.experts, *given), experts(*given))


def test_packed_weights_stay_out_of_a_sharded_state(tmp_path):
    with server(), raises(Unsupported, "is packed for this device"):
        model = torch.nn.ModuleDict({"experts": loaded(stored.experts("awq"), "awq")})
        loader.ShardedStateLoader.save_model(model, str(tmp_path))


def test_a_loader_that_leaves_the_layer_unfinished_stops():
    with server(), raises(Unsupported, f"{NAME} cannot run on Moiety: its loader"):
        call(built(), *batch())


@pytest.mark.parametrize("format", stored.IN_SGLANG)
def test_a_format_is_held_once_updated_in_place_and_moved_by_expert(format):
    first, second, (x, ids, weights) = stored.experts(format), stored.experts(format), batch()
    ids[-2:, 1] = -1
    with server():
        layer = loaded(first, format)
        assert_layer_close(call(layer, x, ids, weights), first(x, ids, weights))
        addresses = [parameter.data_ptr() for parameter in layer.parameters()]

        DefaultModelLoader.restore_weights_before_loading(layer, CPU)
        write(layer, second.tensors)
        assert_layer_close(call(layer, x, ids, weights), second(x, ids, weights))
        DefaultModelLoader.postprocess_weights(layer, CPU)
        assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
        size = sum(parameter.nbytes for name, parameter in layer.named_parameters() if "g_idx" not in name)
        assert size < 1.15 * sum(tensor.nbytes for tensor in first.tensors.values())

        for name, rows in layer.named_parameters():  # as EPLB takes them
            if moe.filter_moe_weight_param_global_expert(name, rows, layer.num_local_experts):
                rows.data.copy_(rows.data[[3, 2, 1, 0]])
        moved = torch.where(ids < 0, ids, stored.EXPERTS - 1 - ids)
        assert_layer_close(call(layer, x, moved, weights), second(x, ids, weights))


@pytest.mark.parametrize("cut", HALVES)
@pytest.mark.parametrize("format", stored.IN_SGLANG)
def test_the_shards_sum_to_the_layer(format, cut):
    experts, given, total = stored.experts(format), batch(), 0
    for rank in HALVES[cut]:
        with server(**rank):
            total += call(loaded(experts, format), *given).float()
    assert_close(total.bfloat16(), experts(*given), roundings=3)


def test_shares_that_split_a_block_of_scales_are_refused():
    config = CompressedTensorsConfig.from_config(stored.IN_VLLM["mxfp4-w4a16"].config)
    with server(by_width=(0, 2)), raises(Unsupported, "48 columns are not whole groups of 32"):
        built(intermediate_size=96, quant_config=config)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gpt_oss_has_its_biases_and_gate(ranks):
    experts, given, total = stored.gpt_oss(), batch(), 0
    share = 96 if ranks == 1 else 64  # the model cuts its width at whole blocks
    for rank in range(ranks):
        own, tensors = slice(rank * share, (rank + 1) * share), experts.tensors
        rows, blocks = slice(2 * own.start, 2 * own.stop), slice(own.start // 32, own.stop // 32)
        parts = {
            "w13_weight": tensors["gate_up_proj_blocks"][:, rows].flatten(2),
            "w13_weight_scale": tensors["gate_up_proj_scales"][:, rows],
            "w13_weight_bias": tensors["gate_up_proj_bias"][:, rows],
            "w2_weight": tensors["down_proj_blocks"][:, :, blocks].flatten(2),
            "w2_weight_scale": tensors["down_proj_scales"][:, :, blocks],
            "w2_weight_bias": tensors["down_proj_bias"],
        }
        with server(by_width=(rank, ranks)):
            gate = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
            config = Mxfp4Config(is_checkpoint_mxfp4_serialized=True)
            layer = built(intermediate_size=experts.WIDTH, quant_config=config, **gate)
            for name, tensor in parts.items():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=None, expert_id=None)
            DefaultModelLoader.postprocess_weights(layer, CPU)
            total += call(layer, *given).float()
    assert_close(total.bfloat16(), experts(*given), roundings=3)


def managed(layer, folders):
    """SGLang's own manager of adapters, and the block of a model that has only that layer."""
    sizes = models.COMMON | models.FAMILIES["qwen3_moe"] | {"num_hidden_layers": 1}
    block = torch.nn.ModuleDict({"experts": layer})
    layers = torch.nn.ModuleList([torch.nn.ModuleDict({"mlp": block})])
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"layers": layers})})
    model.config = transformers.Qwen3MoeConfig(**sizes)
    adapters = [LoRARef(folder.name, folder.name, str(folder), False) for folder in folders]
    settings = {"lora_backend": "torch_native", "lora_paths": adapters}
    return LoRAManager(model, model.config, 3, LoadConfig(), torch.bfloat16, None, **settings), block


@pytest.fixture
def unpinned(monkeypatch):
    """Pinning memory needs a GPU."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for name in ("zeros", "tensor"):
        make = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, make=make, pin_memory=False, **k: make(*a, **k))


def serve(manager, block, adapters, lengths, *given):
    requests = SimpleNamespace(
        lora_ids=adapters,
        batch_size=len(lengths),
        forward_mode=ForwardMode.EXTEND,
        extend_num_tokens=sum(lengths),
        extend_seq_lens=torch.tensor(lengths, dtype=torch.int32),
        extend_seq_lens_cpu=lengths,
    )
    manager.init_cuda_graph_moe_buffers(4, 3, torch.bfloat16, block.experts)
    manager.fetch_new_loras(set(adapters))
    manager.prepare_lora_batch(requests)
    return call(block.experts, *given)


WITH_ALPHA = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}


@pytest.mark.parametrize(
    ("format", "ranks", "gate"),
    [
        ("plain", [{}], {}),
        ("plain", [{}], WITH_ALPHA),
        ("w4a16", HALVES["by_width"], {}),
        ("fp8-block", HALVES["by_experts"], {}),
    ],
)
def test_each_request_has_its_own_adapter(format, ranks, gate, tmp_path, unpinned):
    experts, (x, ids, weights), total = stored.experts(format), batch(), 0
    folders = {8: tmp_path / "first", 3: tmp_path / "second"}
    first, second = (models.save_with_one_for_each(folder, experts, r) for r, folder in folders.items())
    lengths = [2, 3, 3]  # the last row is padding
    for rank in ranks:
        with server(**rank, enable_lora=True):
            manager, block = managed(loaded(experts, format, **gate), folders.values())
            total += serve(manager, block, ["second", None, "first"], lengths, x, ids, weights).float()
    activation = oracle.Activation("swiglu", 1.5, 1, 2) if gate else "swiglu"
    each = [own(x, ids, weights, activation=activation) for own in (second, experts, first)]
    expected = torch.cat([each[0][:2], each[1][2:5], each[2][5:8], each[1][8:]])
    assert_close(total.bfloat16(), expected, roundings=3)


RANKS_OF_THEIR_OWN = {
    "rank_pattern": {"down_proj": 6},
    "alpha_pattern": {"gate_up_proj": 5},
    "use_rslora": True,
}


@pytest.mark.parametrize(
    ("settings", "ranks", "layout"),
    [
        (RANKS_OF_THEIR_OWN, HALVES["by_width"], "gate_up"),
        ({"target_modules": list(stored.SHAPES), "target_parameters": None}, HALVES["by_experts"], "gate_up"),
        ({"target_parameters": ["gate_up_proj"]}, [{}], "interleaved"),
        ({"target_parameters": ["0.mlp.experts.down_proj"]}, [{}], "gate_up"),
    ],
)
def test_an_adapter_that_peft_trained_on_stacked_experts(settings, ranks, layout, tmp_path, unpinned):
    experts, given, total = stored.experts("plain"), batch(), 0
    model = models.save(tmp_path / "base", "qwen3_moe", num_hidden_layers=1)
    own = model.model.layers[0].mlp.experts
    own.gate_up_proj.data, own.down_proj.data = experts.w1.float(), experts.w2.float()
    own = (
        models.adapted(tmp_path / "mine", model, 2, **settings).merge_and_unload().model.layers[0].mlp.experts
    )
    gate = WITH_ALPHA | {"gate_up_interleaved": layout == "interleaved"}
    for rank in ranks:
        with server(**rank, enable_lora=True):
            manager, block = managed(loaded(experts, **gate), [tmp_path / "mine"])
            total += serve(manager, block, ["mine"], [len(given[0])], *given).float()
    merged = experts._replace(w1=own.gate_up_proj.detach(), w2=own.down_proj.detach())
    expected = merged(*given, activation=oracle.Activation("swiglu", 1.5, 1, 2, layout))
    assert_close(total.bfloat16(), expected, roundings=3)


def test_an_adapter_on_the_routers_parameter_is_refused(tmp_path, unpinned):
    model = models.save(tmp_path / "base", "qwen3_moe", num_hidden_layers=1)
    models.adapted(tmp_path / "mine", model, 2, target_parameters=["gate.weight"])
    with server(enable_lora=True), raises(RuntimeError, "targets the parameter gate.weight"):
        managed(loaded(stored.experts("plain")), [tmp_path / "mine"])


ACTIVATIONS = [
    ({"swiglu_limit": 1.0}, oracle.Activation("swiglu", limit=1)),
    ({"gemm1_clamp_limit": 1.0}, oracle.Activation("swiglu_step", limit=1)),
    (
        {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False},
        oracle.Activation("swiglu", 1.5, 1, 2),
    ),
    ({"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 3.0}, oracle.Activation("situ", 2, 3)),
    ({"activation": "gelu"}, oracle.Activation("geglu")),
    ({"activation": "relu2", "is_gated": False}, oracle.Activation("relu2")),
]


@pytest.mark.parametrize(("settings", "activation"), ACTIVATIONS, ids=[str(each) for _, each in ACTIVATIONS])
def test_an_activation(settings, activation):
    x, ids, weights = batch()
    with server():
        layer = loaded(stored.experts("plain"), **settings)
        expected = oracle.fused_moe(
            4 * x, layer.w13_weight, layer.w2_weight, ids, weights, activation=activation
        )
        assert_layer_close(call(layer, 4 * x, ids, weights), expected)


def test_a_weight_on_the_input():
    experts, (x, ids, weights) = stored.experts("plain"), batch()
    with server():
        found = call(loaded(experts, apply_router_weight_on_input=True), x, ids, weights)
    assert_layer_close(found, experts(x, ids, weights, weight_on_input=True))


def test_an_idle_rank_with_a_fused_shared_expert():
    """Its router's empty ids have no column for that expert."""
    x = batch()[0][:0]
    with server():
        layer = loaded(stored.experts("plain"), top_k=3, num_fused_shared_experts=1)
        assert layer(x, TopK(2, layer_id=0).empty_topk_output(CPU)).shape == x.shape


def test_torch_compile_takes_the_layer_whole():
    experts, given = stored.experts("w4a16"), batch()
    with server():
        layer = loaded(experts, "w4a16")
        sent = layer.dispatcher.dispatch(given[0].clone(), StandardTopKOutput(given[2], given[1], None))
        found = torch.compile(layer.run_moe_core, backend="aot_eager", fullgraph=True)(sent).hidden_states
    assert_layer_close(found, experts(*given))


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_inference_is_batch_invariant(deterministic):
    with server(enable_deterministic_inference=deterministic):
        assert loaded(stored.experts("plain")).quant_method.moiety_experts.batch_invariant is deterministic


def test_what_deepep_delivers():
    """The model applies the scaling factor there, and the low-latency combine applies the weights."""
    experts, (x, ids, weights) = stored.experts("fp8-block"), batch()
    with server(deepep_mode="normal"):
        layer = loaded(experts, "fp8-block", kind=DeepEPMoE, routed_scaling_factor=2.5)
        sent = dispatchers.DeepEPNormalDispatchOutput(x, None, ids.long(), weights, [])
        assert_layer_close(layer.run_moe_core(sent).hidden_states, experts(x, ids, weights))

        counts, shape = torch.tensor([3, 0, 8, 1], dtype=torch.int32), (stored.EXPERTS, 8, stored.HIDDEN)
        codes, scales = torch.randn(shape).to(E4M3), stored.positive(stored.EXPERTS, 1, 8).mT
        found = layer.run_moe_core(dispatchers.DeepEPLLDispatchOutput(codes, scales, ids, weights, counts, 2))
    assert found.format == dispatchers.CombineInputFormat.DEEPEP_LL
    filled = torch.arange(8) < counts[:, None]
    rows, own = (codes.float() * spread(scales, (1, 128), shape))[filled], filled.nonzero()[:, :1]
    assert_layer_close(found.hidden_states[filled], experts(rows, own, torch.ones(own.shape)))


@pytest.mark.parametrize(
    ("settings", "layer", "reason"),
    [
        ({"enable_lora": True, "moe_a2a_backend": "deepep"}, {}, "LoRA is enabled, and deepep"),
        ({"cpu_offload_gb": 1}, {}, "weights are offloaded"),
        ({}, {"no_combine": True}, "the model combines"),
        ({}, {"activation": "situ"}, "Moiety lacks its activation, situ"),
        ({}, {"quant_config": Fp8Config()}, "it is to be quantized as it loads"),
    ],
)
def test_a_layer_that_cannot_run_stops_with_its_reason(settings, layer, reason):
    with server(**settings), raises(ValueError, f"{NAME} cannot run on Moiety: {reason}"):
        built(**layer)


def test_a_format_that_is_not_read_stops_with_its_name():
    from sglang.srt.layers.quantization.w8a8_int8 import W8A8Int8Config

    with server(), raises(ValueError, f"{NAME} cannot run on Moiety|W8A8Int8MoEMethod"):
        built(quant_config=W8A8Int8Config({}))
