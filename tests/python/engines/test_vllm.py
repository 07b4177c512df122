"""vLLM on the CPU: whole engines, and models that its loader has loaded."""

import logging
from pathlib import Path

import models
import pytest
import torch
from loading import Loaded, batch, engine_on
from models import LORA, request
from support import oracle, process, stored
from support.compare import assert_close, assert_layer_close, raises
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.lora.layers import LoRAMapping
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.model_loader import ShardedStateLoader

import moiety
import moiety.transformers
from moiety.serving._engines import Unsupported

MXFP4 = {"quant_method": "mxfp4"}


@pytest.fixture(scope="module", autouse=True)
def switched_on(installed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOIETY_SERVE", "1")
        yield


@pytest.fixture
def lines():
    """A filter outlasts vLLM's setting up of its logs, which drops handlers."""
    found, logger = [], logging.getLogger("vllm.moiety")
    logger.addFilter(lambda record: found.append(record.getMessage()))
    yield found
    logger.filters.clear()


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("qwen3_moe", "the router"),
        ("qwen2_moe", "the shared expert"),
        ("deepseek_v3", "the router and shared expert"),
    ],
)
def test_the_tokens_are_those_of_transformers_before_and_after_a_reload(family, fused, tmp_path, lines):
    first, second = (models.continued(models.save(tmp_path / name, family)) for name in ("first", "second"))
    with engine_on(tmp_path / "first") as engine:
        layers = f"model.layers.{{0-1}}.mlp.experts (float32, with {fused})"
        assert lines == [f"Moiety {moiety.__version__} runs 2 of 2 MoE layers: {layers}"]
        assert models.tokens(engine) == first
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "second")})
        assert models.tokens(engine) == second != first


@pytest.mark.parametrize("format", stored.IN_VLLM)
def test_a_format_is_held_once_reloaded_in_place_and_moved_by_expert(format, tmp_path, lines):
    first, second = stored.experts(format), stored.experts(format)
    held, _, quantization = stored.IN_VLLM[format]
    tensors = models.save_with(tmp_path, first, quantization)
    loaded = Loaded(tmp_path)
    assert f"runs 1 of 1 MoE layers: model.layers.0.mlp.experts ({held}" in lines[0]
    x, ids, weights = batch()
    ids[-2:, 1] = -1
    assert_layer_close(loaded.experts(x, ids, weights), first(x, ids, weights))

    parameters = dict(loaded.layer.named_parameters())
    assert sum(p.nbytes for p in parameters.values()) < 1.15 * sum(t.nbytes for t in first.tensors.values())
    addresses = {name: parameter.data_ptr() for name, parameter in parameters.items()}
    loaded.reload(tensors | {f"{models.BLOCK}experts.{name}": t for name, t in second.tensors.items()})
    assert {name: parameter.data_ptr() for name, parameter in loaded.layer.named_parameters()} == addresses
    assert_layer_close(loaded.experts(x, ids, weights), second(x, ids, weights))

    for rows in loaded.layer.get_expert_weights():  # as EPLB takes them
        rows.data.copy_(rows.view(torch.uint8).flip(0).view(rows.dtype))
    moved = torch.where(ids < 0, ids, stored.EXPERTS - 1 - ids)
    assert_layer_close(loaded.experts(x, moved, weights), second(x, ids, weights))


@pytest.mark.parametrize(
    ("format", "recipe"),
    [
        *(
            (format, {})
            for format in ["int4", "int8", "fp8", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]
        ),
        ("int4", {"zero_points": True}),
    ],
)
def test_what_save_pretrained_wrote_is_loaded_with_its_values(format, recipe, tmp_path, lines):
    model = models.save(tmp_path / "plain", "qwen3_moe", num_hidden_layers=1).bfloat16()
    moiety.transformers.quantize_experts(model, format, **recipe)
    model.save_pretrained(tmp_path / "saved")
    loaded = Loaded(tmp_path / "saved")
    assert "runs 1 of 1 MoE layers" in lines[0]
    x, ids, weights = batch()
    assert_layer_close(loaded.experts(x, ids, weights), model.model.layers[0].mlp.experts(x, ids, weights))


def test_packed_weights_stay_out_of_a_sharded_state(tmp_path):
    models.save_with(tmp_path, stored.experts("awq"), stored.FORMATS["awq"].config)
    loaded = Loaded(tmp_path)
    with raises(Unsupported, "is packed for this device"):
        ShardedStateLoader.save_model(loaded.model, str(tmp_path))


def test_a_sharded_state_with_a_fused_router_loads_again(tmp_path):
    models.save_with(tmp_path, stored.experts("plain"), None)
    first, x = Loaded(tmp_path), batch()[0]
    assert first.mlp.experts.gate is None
    ShardedStateLoader.save_model(first.model, str(tmp_path))
    assert torch.equal(Loaded(tmp_path, load_format="sharded_state").block(x), first.block(x))


def test_a_width_that_splits_a_block_of_scales_is_refused(tmp_path):
    """As a rank's share of a wider one does."""
    models.save(tmp_path, "qwen3_moe", num_hidden_layers=1, moe_intermediate_size=48)
    settings = {"quantization_config": stored.IN_VLLM["mxfp4-w4a16"].config}
    with raises(Unsupported, "48 columns are not whole groups of 32"):
        Loaded(tmp_path, load_format="dummy", dtype="bfloat16", hf_overrides=settings)


def test_the_precision_that_is_allowed_reaches_the_layer(tmp_path, lines, monkeypatch):
    monkeypatch.setenv("MOIETY_PRECISION", "fp4")
    models.save_with(tmp_path, stored.experts("w4a16"), stored.FORMATS["w4a16"].config)
    Loaded(tmp_path)
    assert lines[0].endswith("(int4, with the router, fp8 rows allowed)")


def test_gpt_oss_has_its_biases_and_gate(tmp_path):
    experts = stored.gpt_oss()
    tensors = models.save_with(tmp_path, experts, MXFP4, "gpt_oss")
    x = batch()[0]
    logits = torch.nn.functional.linear(
        x, *(tensors[f"{models.BLOCK}router.{n}"] for n in ("weight", "bias"))
    )
    assert_layer_close(Loaded(tmp_path).block(x), experts(x, *oracle.route(logits, stored.TOP_K)))


def test_adapters_that_were_trained_on_int4_experts_are_served_in_one_batch(tmp_path, lines):
    model = models.save(tmp_path / "plain", "qwen3_moe")
    moiety.transformers.quantize_experts(model, "int4", group_size=32)
    model.save_pretrained(tmp_path / "int4")
    plain = models.continued(model)
    first = models.continued(models.adapted(tmp_path / "first", model, 8, target_modules=["q_proj"]))
    second = models.continued(models.adapted(tmp_path / "second", model, 3))
    assert all(len({*map(tuple, each)}) == 3 for each in zip(plain, first, second, strict=True))
    one, two = request(1, tmp_path / "first"), request(2, tmp_path / "second")
    with engine_on(tmp_path / "int4", **LORA) as engine:
        assert lines[0].endswith("runs 2 of 2 MoE layers: model.layers.{0-1}.mlp.experts (int4)")
        assert models.tokens(engine, [one, None, two, one]) == [first[0], plain[1], second[2], first[3]]
        assert models.tokens(engine) == plain
        assert models.tokens(engine, request(3, tmp_path / "second")) == second  # which takes a slot over


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_an_adapter_reaches_all_of_a_block(family, tmp_path):
    """vLLM has another name for Mixtral's block, and Qwen's holds its gates twice."""
    model = models.save(tmp_path / "base", family)
    everywhere = {"target_modules": "all-linear", "target_parameters": None}
    adapted = models.continued(models.adapted(tmp_path / "adapter", model, 4, **everywhere))
    with engine_on(tmp_path / "base", **LORA) as engine:
        assert models.tokens(engine, request(1, tmp_path / "adapter")) == adapted != models.continued(model)


@pytest.mark.parametrize("as_a_pair", [False, True])
def test_gpt_oss_takes_an_adapter_on_its_interleaved_rows(as_a_pair, tmp_path):
    experts, (x, ids, weights) = stored.gpt_oss(), batch()
    models.save_with(tmp_path / "model", experts, MXFP4, "gpt_oss")
    model = models.save(tmp_path / "plain", "gpt_oss", num_hidden_layers=1)
    own = model.model.layers[0].mlp.experts
    own.gate_up_proj.data, own.down_proj.data = experts.w1.mT.float(), experts.w2.mT.float()
    own = models.adapted(tmp_path / "adapter", model, 4).merge_and_unload().model.layers[0].mlp.experts
    adapted = experts._replace(w1=own.gate_up_proj.mT, w2=own.down_proj.mT)
    loaded = Loaded(tmp_path / "model", **LORA | {"enable_mixed_moe_lora_format": as_a_pair})
    wanted = request(1, tmp_path / "adapter")
    with set_current_vllm_config(loaded.config):
        manager = WorkerLoRAManager(loaded.config, torch.device("cpu"), loaded.model.embedding_modules)
        manager.create_lora_manager(loaded.model, loaded.config)
        manager.set_active_adapters({wanted}, LoRAMapping((1,) * 5 + (0,) * 4, (1, 0)))
    expected = torch.cat([adapted(x, ids, weights)[:5], experts(x, ids, weights)[5:]])
    assert_layer_close(loaded.experts(x, ids, weights), expected)


def test_two_ranks_agree_by_width_and_by_experts(tmp_path):
    calls = {}
    for format in ("fp8-block", "w4a16-zeros", "awq", "gpt-oss"):
        if format == "gpt-oss":
            models.save_with(tmp_path / format, experts := stored.gpt_oss(), MXFP4, "gpt_oss")
        else:
            models.save_with(
                tmp_path / format, experts := stored.experts(format), stored.FORMATS[format].config
            )
        calls[format] = (given := batch()), experts(*given)
    tokens = models.continued(models.save(tmp_path / "whole", "deepseek_v3"))
    base = models.save(tmp_path / "base", "qwen3_moe", num_hidden_layers=1)
    adapted = models.continued(models.adapted(tmp_path / "adapter", base, 4))
    torch.save({"calls": calls, "tokens": tokens, "adapted": adapted}, tmp_path / "expected.pt")
    script = Path(__file__).with_name("vllm_rank.py")
    program = f"""
        import runpy, sys
        sys.path[:0], sys.argv[1:] = {[str(script.parent), str(script.parents[1])]}, [{str(tmp_path)!r}]
        runpy.run_path({str(script)!r})
    """
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR"}  # or the second rank fills its pipe while the first is awaited
    ranks = [process.start(program, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, **quiet) for rank in range(2)]
    try:
        for rank in ranks:
            assert process.finish(rank).endswith("agreed")
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder, experts = tmp_path_factory.mktemp("plain"), stored.experts("plain")
    return folder, experts, models.save_with(folder, experts, None)


@pytest.fixture(scope="module")
def config(plain):
    return Loaded(plain[0]).config


def built(config, experts, name, **settings):
    """A layer that no model of these tests has, in a block of its own."""
    from moiety.serving._vllm import start

    with set_current_vllm_config(config):
        sizes = stored.EXPERTS, stored.TOP_K, stored.HIDDEN, stored.WIDTH
        arguments = dict(
            zip(("num_experts", "top_k", "hidden_size", "intermediate_size"), sizes, strict=True)
        )
        runner = FusedMoEFactory(**arguments | settings, params_dtype=torch.bfloat16, prefix=name)
        layer = runner.routed_experts
        layer.w13_weight.copy_(experts.w1)
        layer.w2_weight.copy_(experts.w2)
        layer.quant_method.process_weights_after_loading(layer)
        start(torch.nn.ModuleList([runner]), config)
    return layer


ACTIVATIONS = {
    "silu": ({"swiglu_limit": 1.0}, oracle.Activation("swiglu", limit=1)),
    "swigluoai_uninterleave": (
        {"swiglu_alpha": 1.5, "swiglu_beta": 0.5, "swiglu_limit": 2.0},
        oracle.Activation("swiglu", 1.5, 0.5, 2),
    ),
    "swiglustep": ({}, "swiglu_step"),
    "situ": (
        {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
        oracle.Activation("situ", 2, 3),
    ),
    "gelu": ({}, "geglu"),
    "gelu_tanh": ({}, "geglu_tanh"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation(name, plain, config):
    settings, activation = ACTIVATIONS[name]
    layer = built(config, plain[1], name, activation=name, **settings)
    x, ids, weights = batch()
    expected = oracle.fused_moe(4 * x, layer.w13_weight, layer.w2_weight, ids, weights, activation=activation)
    assert_layer_close(layer.quant_method.apply(layer, 4 * x, weights, ids), expected)


def test_a_weight_on_the_input_is_applied_once(plain, config):
    layer = built(config, plain[1], "on input", top_k=1, apply_router_weight_on_input=True)
    x, ids, _ = batch()
    ids, weights = ids[:, :1], torch.full((len(x), 1), 0.5)
    expected = plain[1](x, ids, weights, weight_on_input=True)
    assert_layer_close(layer.quant_method.apply(layer, x, weights, ids), expected)


def test_more_rows_than_the_workspace_is_for(plain, config):
    layer, (x, ids, weights) = built(config, plain[1], "many rows"), batch(500)
    assert_layer_close(layer.quant_method.apply(layer, x, weights, ids), plain[1](x, ids, weights))


def test_a_batched_dispatcher_gets_batched_moe(plain, config, monkeypatch):
    """vLLM's own dispatcher of that kind for one device stands in for DeepEP's."""
    dispatcher = BatchedPrepareAndFinalize(16, stored.EXPERTS, 1, 0)
    monkeypatch.setattr("moiety.serving._vllm.maybe_make_prepare_finalize", lambda *_, **__: dispatcher)
    layer = built(config, plain[1], "batched", custom_routing_function=lambda **_: None)
    x, ids, weights = batch()
    assert_close(layer.quant_method.apply(layer, x, weights, ids), plain[1](x, ids, weights), roundings=3)


BIAS = torch.tensor([0.3, 0.0, 0.1, 0.2])
GROUPED = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
ROUTERS = {
    "FusedTopKRouter": ({"renormalize": False}, {"renormalize": False}),
    "FusedTopKBiasRouter": (BIASED, {"score": "sigmoid", "bias": BIAS, "scale": 2.5}),
    "GroupedTopKRouter": (BIASED | GROUPED, {"score": "sigmoid", "bias": BIAS, "scale": 2.5, "groups": 2}),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_the_block_routes_as_a_gpus_router_is_set_to(name, plain, config):
    settings, recipe = ROUTERS[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router_factory.current_platform, "is_cpu", lambda: False, raising=False)
        router = router_factory.create_fused_moe_router(stored.TOP_K, stored.EXPERTS, **settings)
    assert type(router).__name__ == name
    layer = built(config, plain[1], name, router=router)
    x, logits = batch()[0], torch.randn(9, stored.EXPERTS)
    expected = plain[1](x, *oracle.route(logits, stored.TOP_K, **recipe))
    assert_layer_close(layer.forward_monolithic(x, logits), expected)


def test_a_router_of_the_models_own_stays_in_use(plain, config):
    layer = built(config, plain[1], "own router", custom_routing_function=lambda **_: None)
    assert not layer.quant_method.is_monolithic


def with_graphs(config):
    config.compilation_config.cudagraph_capture_sizes = [1, 2, 4, 32, 40]


@pytest.mark.parametrize(("family", "has_mask"), [("deepseek_v3", True), ("qwen3_moe", False)])
def test_padding_takes_the_first_tokens_experts_where_that_spares_some(
    family, has_mask, tmp_path, monkeypatch
):
    model = models.save(tmp_path, family, num_hidden_layers=1)
    monkeypatch.setattr(envs, "VLLM_MOE_SKIP_PADDING", has_mask)
    loaded = Loaded(tmp_path, with_graphs, dtype="float32")
    for tokens, marked in ((2, 2), (4, 4), (4, 3), (5, 5), (40, 40)):
        x, is_padding = torch.randn(tokens, stored.HIDDEN), torch.arange(marked) == marked - 1
        expected = model.model.layers[0].mlp(x[None])[0].detach()
        if has_mask and tokens == marked == 4:
            expected[-1] = expected[0]
        torch.testing.assert_close(loaded.block(x, is_padding=is_padding), expected, rtol=1e-4, atol=1e-4)


def test_padding_takes_the_first_tokens_logits(plain):
    loaded = Loaded(plain[0], with_graphs)
    layer = built(loaded.config, plain[1], "given logits")
    x, logits = batch(4)[0], torch.eye(4) + torch.arange(4) / 8
    with loaded.running(4, is_padding=torch.arange(4) > 1):
        found = layer.forward_monolithic(x, logits)
    assert_layer_close(found, plain[1](x, *oracle.route(logits[[0, 1, 0, 0]], stored.TOP_K)))


def test_the_layer_is_batch_invariant_if_vllm_is(plain, config, monkeypatch):
    for invariant in (False, True):
        monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", invariant)
        layer = built(config, plain[1], f"invariant: {invariant}")
        assert layer.quant_method.moe_kernel.fused_experts.layer.batch_invariant is invariant


def test_a_layer_that_is_left_to_vllm_is_named_with_its_reason(plain, config, lines, monkeypatch):
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as stock

    from moiety.serving._vllm import Method, start

    monkeypatch.setattr(stock, "select_unquantized_moe_backend", lambda **_: (None, None))  # none is compiled
    with set_current_vllm_config(config):
        runner = FusedMoEFactory(
            4, 2, 128, 128, activation="situ", activation_situ_beta=2.0, prefix="l.3.moe"
        )
    assert not isinstance(runner.routed_experts.quant_method, Method)
    start(torch.nn.ModuleList([runner]), config)
    assert lines[-1].endswith(
        "runs 0 of 1 MoE layers. Left to vLLM: l.3.moe (Moiety lacks its activation, situ)"
    )


def test_compiled_models_are_not_shared_with_stock_vllm(config):
    assert envs.compile_factors()["MOIETY_SERVE"] == moiety.__version__


def test_a_release_that_lacks_the_seam_stops(config, monkeypatch):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    with raises(RuntimeError, "_get_quant_method|Moiety supports vLLM 0.33"):
        moiety.serving._install.__wrapped__(moiety.serving.VLLM)
