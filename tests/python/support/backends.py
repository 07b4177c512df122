"""The devices and tactics of this machine, as test parameters, and calls that are poisoned and guarded."""

from dataclasses import dataclass

import pytest
import torch

import moiety
from support import oracle
from support.arrays import BF16, FP16, Guarded, name_of
from support.card import CARD, half

GEMM_STEPS = ("gemm", "wgrad", "up", "down")


def native(call):
    """The call with the oracle's description of an activation replaced by the product's."""
    if not isinstance(call.get("activation"), oracle.Activation):
        return call
    kind, alpha, beta, limit, layout = call["activation"]
    return call | {"activation": moiety.Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)}


def gemm_kernels(explanation):
    return [kernel for kernel in explanation.kernels if kernel.step in GEMM_STEPS]


def dtypes(operation, *args, **call):
    return [kernel.dtype for kernel in gemm_kernels(moiety.explain(operation, *args, **native(call)))]


def families(operation, **call):
    """The families of the GEMMs that the planner chooses."""
    return {kernel.family for kernel in gemm_kernels(moiety.explain(operation, **native(call)))}


def through_parts(call):
    """A layer with both biases, as permute, two grouped GEMMs and combine."""
    x, offsets, rows = moiety.permute(call["x"], call["ids"], len(call["w1"]))
    hidden = moiety.grouped_gemm(x, call["w1"], offsets, bias=call["bias1"], activation=call["activation"])
    return moiety.combine(
        moiety.grouped_gemm(hidden, call["w2"], offsets, bias=call["bias2"]), rows, call["weights"]
    )


def keep_busy():
    """Holds torch's current stream for about 30 ms, so that other streams overtake what follows."""
    torch.cuda._sleep(50_000_000)


@dataclass(frozen=True)
class Backend:
    device: str
    tactic: str | None = None  # None leaves the choice to the planner
    family: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.device, self.tactic)))

    @property
    def general_family(self):
        """The family that takes any dtype and any strides."""
        return "cpu" if self.device == "cpu" else "simt"

    def takes(self, dtype):
        return self.device == "cpu" or self.family is None or self.family in CARD.families(dtype)

    def grouped_gemm(self, *, out_dtype=None, out_order="row", onto=None, **call):
        """`onto` holds the values to accumulate onto."""
        w = call["w"]
        columns = (len(w[0]) if isinstance(w, list | tuple) else w.shape[1]) // oracle.rows_per_column(
            call.get("activation")
        )
        out = Guarded((len(call["x"]), columns), out_dtype or call["x"].dtype, self.device, out_order)
        if onto is not None:
            out.array.copy_(onto)
        return self.run(moiety.grouped_gemm, call | {"accumulate": onto is not None}, out)

    def fused_moe(self, *, out_dtype=None, out_order="row", **call):
        out = Guarded(call["x"].shape, out_dtype or call["x"].dtype, self.device, out_order)
        return self.run(moiety.fused_moe, call, out)

    def run(self, operation, call, out):
        call = native(call) | {"out": out.array}
        workspace_bytes = self.explain(operation, call).workspace_bytes
        workspace = Guarded((1, workspace_bytes), torch.uint8, self.device, "odd")
        if workspace_bytes:
            call = call | {"workspace": workspace.array[0]}
            call.pop("max_workspace_bytes", None)  # the workspace is now the cap
        assert operation(**call, tactic=self.tactic) is call["out"]
        out.assert_intact("out")
        workspace.assert_intact("the workspace")
        return call["out"]

    def explain(self, operation, call):
        """Asserts that the call runs where it was sent; skips if the planner says why it cannot."""
        try:
            explanation = moiety.explain(operation, **call, tactic=self.tactic)
        except ValueError:
            for kernel in gemm_kernels(moiety.explain(operation, **call)):
                for tactic in kernel.tactics:
                    if tactic.name == self.tactic and tactic.refused:
                        pytest.skip(f"{tactic.name} is refused for {kernel.step}: {tactic.refused}")
            raise
        kernels = gemm_kernels(explanation)
        assert [kernel.step for kernel in kernels] in (["gemm"], ["wgrad"], ["up", "down"])
        for kernel in kernels:
            assert (kernel.family == "cpu") == (self.device == "cpu")
            if self.tactic:
                assert (kernel.tactic, kernel.family) == (self.tactic, self.family)
        return explanation


def tactics_of(device, codes=None, choosy=False):
    """A back end for each tactic offered for a plain 16-bit GEMM, the planner's choice first.

    With `codes`, it is a GEMM of "packed" weights, or of "fp8" ones with fast accumulation. `choosy` adds the
    tactics that refuse most formats and operations.
    """
    if device == "cuda" and not torch.cuda.is_available():
        return [Backend(device)]  # so that there is something to skip
    x, w = (torch.zeros(shape, dtype=half(device), device=device) for shape in [(512, 256), (4, 256, 256)])
    options = {"fast_accumulation": True} if codes == "fp8" else {}
    if codes:
        w = moiety.quantize(w.cpu(), "int4" if codes == "packed" else "fp8").to(device)
    offsets = torch.empty(4, dtype=torch.int32, device=device)
    offered = offered_for(device, moiety.explain(moiety.grouped_gemm, x, w, offsets, **options))
    return [backend for backend in offered if choosy or not str(backend).endswith("_triple")]


def wgrad_tactics_of(device):
    """Likewise, for a 16-bit wgrad."""
    if device == "cuda" and not torch.cuda.is_available():
        return [Backend(device)]
    rows = torch.zeros(2048, 256, dtype=half(device), device=device)
    offsets = torch.empty(4, dtype=torch.int32, device=device)
    return offered_for(device, moiety.explain(moiety.grouped_wgrad, rows, rows, offsets))


def offered_for(device, explanation):
    """A back end for each tactic that the call's one GEMM could take, the planner's choice first."""
    [kernel] = gemm_kernels(explanation)
    offered = sorted(
        (t for t in kernel.tactics if not t.refused), key=lambda tactic: tactic.name != kernel.tactic
    )
    return [Backend(device, tactic.name, tactic.family) for tactic in offered] or [Backend(device)]


def first_of_each_family(backends):
    return list({backend.family: backend for backend in reversed(backends)}.values())


def marks_of(backend):
    return pytest.mark.gpu if backend.device == "cuda" else ()


def on(backends):
    return pytest.mark.parametrize(
        "backend", [pytest.param(b, id=str(b), marks=marks_of(b)) for b in backends]
    )


def on_16_bit_inputs(backends):
    pairs = [(backend, dtype) for backend in backends for dtype in (BF16, FP16) if backend.takes(dtype)]
    return pytest.mark.parametrize(
        ("backend", "dtype"),
        [pytest.param(b, dtype, id=f"{b}-{name_of(dtype)}", marks=marks_of(b)) for b, dtype in pairs],
    )


TACTICS = {device: tactics_of(device) for device in ("cpu", "cuda")}
ALL_TACTICS = TACTICS["cpu"] + TACTICS["cuda"]
FAMILIES = TACTICS["cpu"] + first_of_each_family(TACTICS["cuda"])  # the CPU compiles nothing

every_device = on([Backend("cpu"), Backend("cuda")])
every_tactic = on(ALL_TACTICS)
every_gpu_tactic = on(TACTICS["cuda"])
every_general_tactic = on([backend for backend in ALL_TACTICS if backend.family in (None, "cpu", "simt")])
every_family = on(FAMILIES)
every_family_and_16_bit_input = on_16_bit_inputs(FAMILIES)
