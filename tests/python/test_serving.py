"""What the plug-ins share, with no engine. tests/python/engines has them inside the real ones."""

import dataclasses
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata

import pytest
import torch
from support import process, stored
from support.card import half
from support.compare import raises, relative_error
from support.manual import ROOT

import moiety
from moiety import _cli, serving
from moiety.serving import _formats
from moiety.serving._adapters import in_engines_names
from moiety.serving._engines import SGLANG, VLLM
from moiety.serving._experts import precision_for
from moiety.serving._roster import roster
from moiety.serving._updates import Updated


def test_with_the_plug_in_off_nothing_is_imported():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    program = f"""
        import pkgutil, sys
        pkgutil.resolve_name({points["vllm.general_plugins"]["moiety"]!r})()
        pkgutil.resolve_name({points["sglang.srt.plugins"]["moiety"]!r})
        print(sorted({{"torch", "vllm", "sglang"}} & sys.modules.keys()))
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert process.run(program, MOIETY_SERVE="") == "[]\nFalse"


def test_an_unknown_setting_of_the_switch_is_refused(monkeypatch):
    monkeypatch.setenv("MOIETY_SERVE", "true")
    with raises(ValueError, "MOIETY_SERVE is 'true'; expected 0 or 1"):
        serving.register_vllm()


@pytest.fixture
def installed(monkeypatch):
    versions = {}

    def version(package):
        if package not in versions:
            raise metadata.PackageNotFoundError(package)
        return versions[package]

    monkeypatch.setattr(metadata, "version", version)
    return versions


@pytest.mark.parametrize(
    ("engine", "version", "supported"),
    [
        (VLLM, "0.33.1+cu130", True),
        (VLLM, "0.330.0", False),
        (VLLM, "0.32.0", False),
        (SGLANG, "0.5.23.post1", True),
        (SGLANG, "0.5.2", False),
    ],
)
def test_a_release_is_known_by_its_first_numbers(engine, version, supported, installed):
    installed[engine.package] = version
    assert engine.is_supported() is supported


def test_another_release_stops_and_names_the_supported_ones(installed, monkeypatch):
    installed["vllm"] = "0.99.0"
    monkeypatch.setenv("MOIETY_SERVE", "1")
    with raises(RuntimeError, "Moiety supports vLLM 0.33|this is 0.99.0|leave out MOIETY_SERVE=1"):
        serving.register_vllm()


def test_the_doctor_reports_the_engines(installed, capsys):
    for versions, lines in (
        ({}, ["vLLM      not installed", "SGLang    not installed"]),
        ({"vllm": "0.33.0"}, ["vLLM      0.33.0, with MOIETY_SERVE=1"]),
        ({"sglang": "0.4.0"}, ["SGLang    0.4.0, not supported", "Moiety supports SGLang 0.5.23"]),
    ):
        installed.update(versions)
        assert _cli.main(["doctor"]) == 0
        printed = capsys.readouterr().out
        assert all(line in printed for line in lines)


def test_the_line_names_every_layer():
    w1, w2 = torch.ones(2, 64, 32), torch.ones(2, 32, 32)
    plain = moiety.MoE(w1, w2, 1, router_weight=torch.ones(2, 32), dtype=torch.float32)
    packed = moiety.MoE(moiety.quantize(w1, "int4"), moiety.quantize(w2, "int4"), 1)
    ours = {f"layers.{n}.moe": plain for n in (0, 1, 2, 10)} | {"layers.4.moe": packed}
    assert roster("vLLM", ours, {"draft": "why"}) == (
        f"Moiety {moiety.__version__} runs 5 of 6 MoE layers: "
        "layers.{0-2,10}.moe (float32, with the router); layers.4.moe (int4). Left to vLLM: draft (why)"
    )


def test_each_format_takes_what_it_can_of_the_precision_that_is_allowed(monkeypatch):
    plain = torch.ones(1, 32, 128)
    every = plain, moiety.quantize(plain, "int4"), moiety.quantize(plain, "nvfp4")
    for setting, expected in (("", [None] * 3), ("fp8", [None, "fp8", "fp8"]), ("fp4", [None, "fp8", "fp4"])):
        monkeypatch.setenv("MOIETY_PRECISION", setting)
        assert list(map(precision_for, every)) == expected
    monkeypatch.setenv("MOIETY_PRECISION", "int8")
    with raises(ValueError, "MOIETY_PRECISION is 'int8'; expected fp8 or fp4"):
        precision_for(plain)


READERS = {
    "plain": _formats.plain,
    "fp8-tensor": _formats.fp8(None),
    "fp8-channel": _formats.fp8(None),
    "fp8-block": _formats.fp8([128, 128]),
    "w4a16-zeros": _formats.integers(4, 64),
    "w8a16": _formats.integers(8, -1),
    "gptq": _formats.integers(4, 64, transposed=True),
    "awq": _formats.awq(64),
    "nvfp4-modelopt": _formats.nvfp4,
}


def stacked(experts, format, device):
    """As an engine's parameters hold them."""

    def joined(projections, expert, part):
        parts = [experts.tensors[f"{expert}.{projection}.{part}"] for projection in projections]
        if parts[0].ndim == 0:
            return torch.stack(parts).squeeze()
        return torch.cat(parts, -1 if format in ("gptq", "awq") else 0)

    names = {name.split(".")[2] for name in experts.tensors}
    return {
        f"{prefix}_{part}": torch.stack([joined(own, e, part) for e in range(stored.EXPERTS)]).to(device)
        for prefix, own in (("w13", ["gate_proj", "up_proj"]), ("w2", ["down_proj"]))
        for part in sorted(names)
    }


class Layer(torch.nn.Module):
    def __init__(self, format, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(torch.empty_like(tensor), requires_grad=False))
        self.projections = {prefix: Updated(self, prefix, READERS[format]) for prefix in ("w13", "w2")}
        self.write(tensors)
        self.experts = moiety.MoE(*self.finish(), stored.TOP_K)

    def write(self, tensors, map=map):
        def one(name, expert):
            parameter = self.get_parameter(name)
            write = partial(self.projections[name.partition("_")[0]].write, parameter, expert)
            write(lambda: parameter.data[expert].copy_(tensors[name][expert]))

        list(map(one, *zip(*((name, e) for name in tensors for e in range(stored.EXPERTS)), strict=True)))

    def finish(self):
        return [projection.finish() for projection in self.projections.values()]


def batch(device, tokens=40):
    return [
        each.to(device) for each in (torch.randn(tokens, stored.HIDDEN).bfloat16(), *stored.routing(tokens))
    ]


@pytest.mark.parametrize(
    "way", ["cpu", *(pytest.param(way, marks=pytest.mark.gpu) for way in ("cuda", "graph"))]
)
@pytest.mark.parametrize("format", READERS)
def test_an_update_takes_effect_and_leaves_no_copy(format, way):
    device = "cpu" if way == "cpu" else "cuda"
    first, second = stored.experts(format), stored.experts(format)
    layer, (x, ids, weights) = Layer(format, stacked(first, format, device)), batch(device)
    sizes = [(parameter.data_ptr(), parameter.nbytes) for parameter in layer.parameters()]
    workspace = torch.empty(layer.experts.prepare(len(x)) or 1, dtype=torch.uint8, device=device)
    call = partial(
        layer.experts, x, ids=ids, weights=weights, out=(out := torch.empty_like(x)), workspace=workspace
    )
    if way == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        call = graph.replay
    limit = 0.08 if format.startswith("fp8") and device == "cuda" else 0.01  # x is then rounded to FP8

    call()
    assert relative_error(out.cpu(), first(x, ids, weights)) < limit
    with ThreadPoolExecutor(2) as threads:  # as loaders have them; a simulated card is one thread's
        layer.write(stacked(second, format, device), map if way == "cuda" else threads.map)
    call()
    assert relative_error(out.cpu(), second(x, ids, weights)) < limit
    assert [(parameter.data_ptr(), parameter.nbytes) for parameter in layer.parameters()] == sizes


def test_half_an_update_is_refused_and_the_old_weights_stay():
    first, second = (stacked(stored.experts("awq"), "awq", "cpu") for _ in range(2))
    layer, (x, ids, weights) = Layer("awq", first), batch("cpu")
    before = layer.experts(x, ids=ids, weights=weights)
    layer.finish()  # after an update of the model's other weights
    layer.write({"w13_scales": second["w13_scales"]})
    with raises(ValueError, "must bring all of w13|lacks 8 parts|old values are kept"):
        layer.finish()
    assert torch.equal(layer.experts(x, ids=ids, weights=weights), before)
    assert layer.w13_scales.numel() == 0


@pytest.mark.gpu
@pytest.mark.per_card
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_fp8_takes_the_tensor_cores_on_every_card(format):
    layer, (x, ids, weights) = Layer(format, stacked(stored.experts(format), format, "cuda")), batch("cuda")
    experts = dataclasses.replace(layer.experts, dtype=half("cuda"))
    kernels = moiety.explain(experts, x.to(experts.dtype), ids=ids, weights=weights).kernels
    families = {kernel.family for kernel in kernels if kernel.tactics}
    assert families and families <= {"wgmma", "mma"}


@pytest.mark.parametrize(
    ("modules", "given", "expected"),
    [
        (["mlp.experts", "mlp.gate"], "mlp.experts.base_layer", "mlp.experts.base_layer"),
        (["block_sparse_moe.experts"], "mlp.experts", "block_sparse_moe.experts"),
        (["ffn.experts", "ffn.gate"], "mlp.gate", "ffn.gate"),
        (["moe.experts", "mlp.down_proj"], "experts.base_layer", "moe.experts.base_layer"),
        (["moe.experts", "mlp.down_proj"], "mlp.down_proj", "mlp.down_proj"),
        (["moe.experts"], "self_attn.o_proj", "self_attn.o_proj"),
    ],
)
def test_an_adapters_part_gets_the_name_of_the_engines_module(modules, given, expected):
    parts = {f"model.layers.1.{given}": "own", f"model.layers.10.{given}": "other"}
    renamed = in_engines_names(parts, [f"model.layers.1.{name}" for name in modules])
    assert renamed == {f"model.layers.1.{expected}": "own", f"model.layers.10.{given}": "other"}
