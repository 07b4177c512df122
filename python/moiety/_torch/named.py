"""Operators that take the public functions' arguments by name. Their schemas and rules are derived."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moiety._arrays.torch_autocast import FLOATS
from moiety._dispatch import PARAMETERS
from moiety._lora import factors_of
from moiety._torch.operator import Operator, flatten, nest, without_autocast
from moiety._torch.table import BUFFERS, KINDS, LORA, WEIGHTS
from moiety._torch.weights import Packed, unstack

Given = dict[str, Any]
"""Arguments by name. In an operator's own functions, weights are `Packed`."""

# An operator writes to none of its inputs unless it names `out` itself, and allocates its own scratch memory.
_NOT_FOR_OPERATORS = ("out", "accumulate", "workspace", "return_preactivation")


def parameters_of(operation: str) -> list[str]:
    """Those of a public function that its operator takes too."""
    return [name for name in PARAMETERS[operation] if name not in _NOT_FOR_OPERATORS]


def unpacked(given: Given) -> Given:
    """As the public functions take them."""
    return {name: value.unpack() if isinstance(value, Packed) else value for name, value in given.items()}


def _keyword(name: str) -> str:
    return name if KINDS[name].input is None else f"{name}_option"


def has_buffers(given: Given) -> bool:
    return any(given.get(buffer) is not None for buffer in BUFFERS.values())


class NamedOperator:
    """`moiety::<the function's name>`. `function` and the fake rule take one `Given`.

    torch.compile takes no operator that both writes to an input and returns a list. So a backward pass that
    can add gradients to `BUFFERS` has a twin for that, which returns an empty tensor for each of them.
    """

    def __init__(self, function: Callable[[Given], Any], names: Iterable[str], returns: str) -> None:
        self.names = sorted(set(names), key=list(KINDS).index)
        self.inputs = [name for name in self.names if KINDS[name].input]
        self.keywords = {name: _keyword(name) for name in self.names if KINDS[name].option}
        inputs = ", ".join(f"{KINDS[name].input} {name}" for name in self.inputs)
        options = ", ".join(f"{KINDS[name].option} {keyword}" for name, keyword in self.keywords.items())

        def run(*inputs: Any, **options: Any) -> Any:
            with without_autocast():
                return function(self.unpack(inputs, options))

        run.__name__ = function.__name__
        schema = f"({inputs}, *, {options}) -> {returns}"
        self.operator = self._adding = Operator(schema, run)
        if "needs" not in self.names or not set(BUFFERS.values()) <= set(self.names):
            return

        def add(*inputs: Any, **options: Any) -> list[Tensor]:
            gradients = run(*inputs, **options)
            return [g.new_empty(0) if any(g is given for given in inputs) else g for g in gradients]

        add.__name__ = function.__name__.removesuffix("backward") + "adding_backward"
        for alias, buffer in zip("ab", BUFFERS.values(), strict=True):
            schema = schema.replace(f"Tensor? {buffer}", f"Tensor({alias}!)? {buffer}")
        self._adding = Operator(schema, add)

    def _for(self, given: Given) -> Operator:
        return self._adding if has_buffers(given) else self.operator

    def __call__(self, given: Given) -> Any:
        """It ignores the names that it does not take, and takes a missing one for None."""
        packed = {name: KINDS[name].pack(given.get(name)) for name in self.names}
        options = {keyword: packed[name][1] for name, keyword in self.keywords.items()}
        return self._for(given)(*[packed[name][0] for name in self.inputs], **options)

    def unpack(self, inputs: Sequence[Any], options: dict[str, Any]) -> Given:
        tensors = dict(zip(self.inputs, inputs, strict=True))
        return {
            name: KINDS[name].unpack(tensors.get(name), options.get(self.keywords.get(name, "")))
            for name in self.names
        }

    def fake(self, rule: Callable[[Given], Any]) -> None:
        for operator in {self.operator, self._adding}:
            operator.register_fake(lambda *inputs, **options: rule(self.unpack(inputs, options)))

    def differentiate(
        self,
        backward: "NamedOperator",
        inputs: Collection[str],
        outputs: Sequence[str] = ("out",),
        unused: Callable[[Given], Collection[str]] = lambda known: (),
    ) -> None:
        """Make `backward` the derivative in `inputs`.

        It takes the first output's gradient as `dout`, another's as `d_<name>`, and by their names what it
        needs of the arguments and the `outputs`. It returns the gradients that `needs` names, as `listed`
        does. `unused` tells from those arguments and outputs which of the inputs this call has not read.
        """
        gradients = ["dout", *(f"d_{name}" for name in outputs[1:])]
        saved = [name for name in backward.inputs if name not in (*gradients, *BUFFERS.values())]

        def setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
            results = _several(output)
            known = dict(zip([*self.inputs, *outputs], [*inputs, *results], strict=True))
            ctx.unused = unused(known | keyword_only_inputs)
            ctx.options = keyword_only_inputs
            # Saving them would forbid other micro-batches to add to them meanwhile.
            ctx.buffers = {buffer: known.get(buffer) for buffer in BUFFERS.values()}
            flat, ctx.saved_lengths = flatten(known[name] for name in saved)
            ctx.save_for_backward(*flat)
            ctx.set_materialize_grads(False)
            pairs = zip(gradients, results, strict=True)
            constants, _ = flatten(result for name, result in pairs if name not in backward.inputs)
            ctx.mark_non_differentiable(*constants)

        def derive(ctx: Any, *douts: Tensor | None) -> tuple[Any, ...]:
            wanted = dict(zip(self.inputs, ctx.needs_input_grad, strict=False))
            needs = [name for name in inputs if _any(wanted[name]) and name not in ctx.unused]
            found: Given = {}
            if needs and any(dout is not None for dout in douts):
                known = dict(zip(saved, nest(ctx.saved_tensors, ctx.saved_lengths), strict=True))
                known |= dict(zip(gradients, douts, strict=True)) | ctx.buffers
                buffered = [name for name, buffer in BUFFERS.items() if known[buffer] is not None]
                needs = [name for name in needs if name not in buffered or any(map(_is_sought, known[name]))]
                options = {key: ctx.options[key] for key in backward.keywords.values() if key != "needs"}
                computed = backward._for(known)(
                    *[known[name] for name in backward.inputs], needs=needs, **options
                )
                lengths = [len(known[name]) if KINDS[name] is LORA else None for name in needs]
                found = dict(zip(needs, nest(_several(computed), lengths), strict=True))
                found |= dict.fromkeys(buffered)
            return tuple(_as_input(name, found.get(name), wanted[name], ctx.options) for name in self.inputs)

        self.operator.register_autograd(derive, setup_context=setup)


def _is_sought(tensor: Tensor) -> bool:
    """Whether the running backward pass wants its gradient. `needs_input_grad` is the same in all of them."""
    if not tensor.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is a leaf for which torch.autograd.grad asks
        return True


def _as_input(name: str, gradient: Any, wanted: Any, options: dict[str, Any]) -> Any:
    """A list, for an input that is one."""
    if KINDS[name] is WEIGHTS:
        return unstack(gradient, options[_keyword(name)], wanted)
    if KINDS[name] is LORA:
        return [gradient[index] if needed and gradient else None for index, needed in enumerate(wanted)]
    return gradient


def _several(output: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (output,) if isinstance(output, Tensor) else output


def _any(flags: bool | list[bool]) -> bool:
    return any(flags) if isinstance(flags, list) else flags


def named(
    names: Iterable[str], returns: str = "Tensor[]"
) -> Callable[[Callable[[Given], Any]], NamedOperator]:
    return lambda function: NamedOperator(function, names, returns)


def listed(found: Given, needs: Iterable[str]) -> list[Any]:
    """As a backward operator returns them: one for each name, but one for each factor of an adapter."""
    return [
        item for name in needs for item in (factors_of(found[name]) if KINDS[name] is LORA else [found[name]])
    ]


def empty_gradients(given: Given) -> list[Tensor]:
    """The fake rule of a backward operator whose gradients are like their operands."""
    operands = listed(given, given["needs"])
    return [a.empty_gradient() if isinstance(a, Packed) else a.new_empty(a.shape) for a in operands]


def result_dtype(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)


def deliver(name: str, result: Tensor, out: Tensor | None, accumulate: bool = False) -> Tensor:
    """Operators write to none of their inputs, so `out` takes a copy."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {list(out.shape)}; expected {list(result.shape)}")
    return out.add_(result) if accumulate else out.copy_(result)
