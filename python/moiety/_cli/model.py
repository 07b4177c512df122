"""A model's expert layer, as the command line names it."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

import typer

from moiety import _native
from moiety._activation import Activation, rows_per_column
from moiety._checkpoint.activations import read_activation
from moiety._checkpoint.config import Config
from moiety._explain import Explanation, parse_explanation


@dataclass(frozen=True)
class Model:
    """The binding reads these fields into a moiety_model."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    dtype: str
    activation: Activation
    column_major: bool
    biases: bool
    max_sms: int | None
    weight_on_input: bool = False
    format: str | None = None
    group_size: int | None = None
    zero_points: bool = False
    fast_accumulation: bool = False
    precision: str | None = None
    lora_rank: int = 0
    lora_dtype: str | None = None
    lora_pair: bool = False
    lora_stacked: bool = False
    backward: bool = False

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"--top-k must be at most --experts, {self.experts}, got {self.top_k}")
        if self.group_size == 0:
            raise ValueError("--group-size must be positive, or -1 for whole rows, got 0")

    @property
    def up_rows(self) -> int:
        return self.intermediate * rows_per_column(self.activation)

    def plan(self, device: str, tokens: int) -> Explanation:
        return parse_explanation(_native.explain_model(self, device, tokens))

    def data(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        parts = [
            f"top {self.top_k} of {self.experts} experts",
            f"hidden {self.hidden}",
            f"expert width {self.intermediate}",
            self.dtype,
            f"{self.format} weights" if self.format else "",
            {None: "", -1: "scales for whole rows"}.get(self.group_size, f"groups of {self.group_size}"),
            "zero points" * self.zero_points,
            "fast accumulation" * self.fast_accumulation,
            f"precision {self.precision}" if self.precision else "",
            self.activation.kind,
            "column-major" * (self.column_major and not self.format),
            "biases" * self.biases,
            "weight on the input" * self.weight_on_input,
            f"{self.lora_dtype or self.dtype} adapters" if self.lora_rank else "",
            "a pair on w1" * self.lora_pair,
            "stacked" * self.lora_stacked,
            "both passes" * self.backward,
            f"at most {self.max_sms} SMs" if self.max_sms else "",
        ]
        return ", ".join(filter(None, parts))


def model_option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model", show_default=False, **settings)


def read_model(
    *,
    config: Annotated[
        str | None,
        model_option("A Hugging Face config.json, its folder, or a Hub id. Other options override it."),
    ] = None,
    experts: Annotated[int | None, model_option("E.", min=1)] = None,
    top_k: Annotated[int | None, model_option("Experts for each token.", min=1)] = None,
    hidden: Annotated[int | None, model_option("H, the width of a token.", min=1)] = None,
    intermediate: Annotated[int | None, model_option("I, the width of an expert.", min=1)] = None,
    dtype: Annotated[str | None, model_option("bfloat16 (default), float16 or float32.")] = None,
    format: Annotated[
        str | None, model_option("A format of moiety.quantize, such as fp8_block or int4.")
    ] = None,
    group_size: Annotated[int | None, model_option("Of int8 or int4; -1 means whole rows.")] = None,
    zero_points: Annotated[
        bool, model_option("The groups of int8 or int4 have them.", "--zero-points")
    ] = False,
    fast_accumulation: Annotated[
        bool, model_option("FP8 sums may stay in the tensor cores.", "--fast-accumulation")
    ] = False,
    precision: Annotated[str | None, model_option("fp8 or fp4: to what operands may be quantized.")] = None,
    activation: Annotated[str | None, model_option("A kind of moiety.Activation; swiglu by default.")] = None,
    layout: Annotated[str | None, model_option("The order of gate and up rows; gate_up by default.")] = None,
    column_major: Annotated[
        bool | None, model_option("The weights' order.", "--column-major/--row-major")
    ] = None,
    biases: Annotated[bool | None, model_option("Whether both products have a bias.")] = None,
    weight_on_input: Annotated[bool | None, model_option("Whether routing weights scale the input.")] = None,
    max_sms: Annotated[int | None, model_option("The most blocks in any launch.", min=1)] = None,
) -> Model:
    if column_major and format is not None:
        raise ValueError(
            "--column-major does not apply to --format, whose weights have an order of their own"
        )
    file = Config.load(config) if config is not None else Config({}, None)
    chosen = read_activation(file) if activation is None else Activation(activation)
    if activation is None and file.family.interleaved == "gate_up_proj":
        layout = layout or "interleaved"
    return Model(
        experts=experts or file.size("experts"),
        top_k=top_k or file.size("top-k"),
        hidden=hidden or file.size("hidden"),
        intermediate=intermediate or file.size("intermediate"),
        dtype=file.dtype() if dtype is None else dtype,
        activation=chosen if layout is None else replace(chosen, layout=layout),
        column_major=file.family.column_major if column_major is None else column_major,
        biases=file.family.biases if biases is None else biases,
        max_sms=max_sms,
        weight_on_input=file.family.weight_on_input if weight_on_input is None else weight_on_input,
        format=format,
        group_size=group_size,
        zero_points=zero_points,
        fast_accumulation=fast_accumulation,
        precision=precision,
    )


def read_any_model(**options: Any) -> Model:
    """`options` are those of `read_model`. If they give no size at all, the layer has Qwen3-30B-A3B's."""
    sizes = {"experts": 128, "top_k": 8, "hidden": 2048, "intermediate": 768}
    is_named = any(options[name] is not None for name in ("config", *sizes))
    return read_model(**options if is_named else options | sizes)
