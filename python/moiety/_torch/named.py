"""Operators that take the public functions' arguments by name. Their schemas and rules are derived."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moiety._arrays.torch import refuse_tangents
from moiety._arrays.torch_autocast import FLOATS
from moiety._dispatch import PARAMETERS
from moiety._lora import factors_of
from moiety._torch.operator import (
    Operator,
    are_plain,
    function_class,
    is_direct,
    is_traced,
    nest,
    without_autocast,
)
from moiety._torch.parts import Parts, in_a_row, put_together, take_apart
from moiety._torch.table import BUFFERS, KINDS, LORA, WEIGHTS, Given
from moiety._torch.weights import Packed, unstack

# An operator writes to none of its inputs unless it names `out` itself, and allocates its own scratch memory.
_NOT_FOR_OPERATORS = ("out", "accumulate", "workspace", "return_preactivation")


def parameters_of(operation: str) -> list[str]:
    """Those of a public function that its operator takes too."""
    return [name for name in PARAMETERS[operation] if name not in _NOT_FOR_OPERATORS]


def _unpacked(given: Given) -> Given:
    """As the public functions take them."""
    return {name: value.unpack() if isinstance(value, Packed) else value for name, value in given.items()}


def _keyword(name: str) -> str:
    return name if KINDS[name].input is None else f"{name}_option"


def has_buffers(given: Given) -> bool:
    return any(given.get(buffer) is not None for buffer in BUFFERS.values())


class NamedOperator:
    """`moiety::<the function's name>`. `function` and the fake rule take one `Given`.

    The function has the arguments as the public functions take them. In the fake rule, weights are `Packed`.
    A plain eager call gives the function the caller's own objects, and never crosses the schema.

    torch.compile takes no operator that both writes to an input and returns a list. So a backward pass that
    can add gradients to `BUFFERS` has a twin for that, which returns an empty tensor for each of them.
    """

    def __init__(self, function: Callable[[Given], Any], names: Iterable[str], returns: str) -> None:
        self.name, self._function = function.__name__, function
        self.names = sorted(set(names), key=list(KINDS).index)
        self.inputs = [name for name in self.names if KINDS[name].input]
        self.keywords = {name: _keyword(name) for name in self.names if KINDS[name].option}
        self._converted = [
            (name, key, unpack) for name, key in self.keywords.items() if (unpack := KINDS[name].unpack)
        ]
        self._eager: Any = None
        inputs = ", ".join(f"{KINDS[name].input} {name}" for name in self.inputs)
        options = ", ".join(f"{KINDS[name].option} {keyword}" for name, keyword in self.keywords.items())
        schema = f"({inputs}, *, {options}) -> {returns}"
        self.operator = self._adding = self._define(self.name, schema)
        self._adds = "needs" in self.names and set(BUFFERS.values()) <= set(self.names)
        if self._adds:
            for alias, buffer in zip("ab", BUFFERS.values(), strict=True):
                schema = schema.replace(f"Tensor? {buffer}", f"Tensor({alias}!)? {buffer}")
            self._adding = self._define(self.name.removesuffix("backward") + "adding_backward", schema)

    def _define(self, name: str, schema: str) -> Operator:
        def run(*inputs: Any, **options: Any) -> Any:
            output = self.run(_unpacked(self.unpack(inputs, options)))
            if isinstance(output, tuple):  # a schema's results cannot be None
                return tuple(inputs[0].new_empty(0) if each is None else each for each in output)
            return output

        run.__name__ = name
        return Operator(schema, run)

    def __call__(self, given: Given) -> Any:
        """It ignores the names that it does not take, and takes a missing one for None."""
        if not is_traced():
            own = dict(zip(self.names, map(given.get, self.names), strict=True))
            parts = take_apart(own, self.inputs)
            tensors, forms = in_a_row(parts)
            refuse_tangents(self.name, tensors)
            if are_plain(tensors) and Packed not in map(type, own.values()):
                if not torch.is_grad_enabled():
                    return self.run(own)
                if self._eager is not None:
                    return self._eager.apply(*tensors, (own, parts, forms))
        return self.call_operator(given)

    def run(self, given: Given) -> Any:
        """Unseen by torch. `given` has just its names, and may be changed."""
        buffers = [given[buffer] for buffer in BUFFERS.values()] if self._adds and has_buffers(given) else ()
        with without_autocast():
            output = self._function(given)
        if buffers:
            return [
                each.new_empty(0) if any(each is buffer for buffer in buffers) else each for each in output
            ]
        return output

    def call_operator(self, given: Given) -> Any:
        packed = {name: KINDS[name].pack(given.get(name)) for name in self.names}
        options = {keyword: packed[name][1] for name, keyword in self.keywords.items()}
        operator = self._adding if has_buffers(given) else self.operator
        return operator(*[packed[name][0] for name in self.inputs], **options)

    def unpack(self, inputs: Sequence[Any], options: dict[str, Any]) -> Given:
        given = dict(zip(self.inputs, inputs, strict=True)) | options
        for name, keyword, unpack in self._converted:
            option = given.pop(keyword)
            given[name] = unpack(given.get(name), option)
        return given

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
        rule = _Derivative(self, backward, inputs, outputs, unused)
        self.operator.register_autograd(rule.of_operator, setup_context=rule.set_up_operator)
        self._eager = function_class(self.name, rule.run_eagerly, rule.of_eager_call)


class _Derivative:
    """What a call saves, and how its gradients follow. The operator and the eager call share both."""

    def __init__(
        self,
        forward: NamedOperator,
        backward: NamedOperator,
        inputs: Collection[str],
        outputs: Sequence[str],
        unused: Callable[[Given], Collection[str]],
    ) -> None:
        self._forward, self._backward = forward, backward
        self._inputs, self._outputs, self._unused = inputs, outputs, unused
        self._douts = ["dout", *(f"d_{name}" for name in outputs[1:])]
        # Saving the buffers would forbid other micro-batches to add to them meanwhile.
        self._saved = set(backward.inputs) - {*self._douts, *BUFFERS.values()}
        self._held = [name for name in backward.names if name in forward.names and name not in self._saved]
        pairs = zip(outputs, self._douts, strict=True)
        self._constants = {name for name, dout in pairs if dout not in backward.inputs}
        self._taken_douts = [(i, dout) for i, dout in enumerate(self._douts) if dout in backward.inputs]
        self._absent = dict.fromkeys(backward.names)

    def _save(self, ctx: Any, given: Given, parts: Parts, output: Any) -> None:
        results = dict(zip(self._outputs, _several(output), strict=True))
        ctx.unused = self._unused(given | results)
        ctx.held = {name: given[name] for name in self._held}
        made = take_apart(results, results)
        saved, ctx.saved_forms = in_a_row({n: part for n, part in (parts | made).items() if n in self._saved})
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[each for n in made if n in self._constants for each in made[n][0]])

    def _derive(self, ctx: Any, wanted: Collection[str], douts: Sequence[Any], is_eager: bool) -> Given:
        """The gradients by name. That of an adapter is a list, and that of separate matrices is a stack."""
        needs = [name for name in self._inputs if name in wanted and name not in ctx.unused]
        if not needs or all(dout is None for dout in douts):
            return {}
        saved, taken = ctx.saved_tensors, {name: douts[index] for index, name in self._taken_douts}
        known = self._absent | ctx.held | put_together(saved, ctx.saved_forms) | taken
        buffered = [name for name, buffer in BUFFERS.items() if known.get(buffer) is not None]
        for name in buffered:
            if name in needs and not any(map(_is_sought, Packed.of(known[name]).tensors)):
                needs.remove(name)
        known["needs"] = needs
        factors = {name: len(factors_of(known[name])) for name in needs if KINDS[name] is LORA}
        tensors = (*taken.values(), *saved)
        if is_eager and not torch.is_grad_enabled() and is_direct(tensors):
            refuse_tangents(self._backward.name, tensors)
            computed = self._backward.run(known)
        else:
            computed = self._backward.call_operator(known)
        gradients = nest(_several(computed), map(factors.get, needs))
        return dict(zip(needs, gradients, strict=True)) | dict.fromkeys(buffered)

    def set_up_operator(
        self, ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any
    ) -> None:
        given = self._forward.unpack(inputs, keyword_only_inputs)
        ctx.layouts = {name: value.layout for name, value in given.items() if isinstance(value, Packed)}
        self._save(ctx, given, take_apart(given, self._forward.inputs), output)

    def of_operator(self, ctx: Any, *douts: Any) -> tuple[Any, ...]:
        flags = dict(zip(self._forward.inputs, ctx.needs_input_grad, strict=False))
        found = self._derive(ctx, [name for name in flags if _any(flags[name])], douts, is_eager=False)
        return tuple(_as_input(name, found.get(name), flags[name], ctx.layouts.get(name)) for name in flags)

    def run_eagerly(self, ctx: Any, *arguments: Any) -> Any:
        given, parts, ctx.forms = arguments[-1]
        output = self._forward.run(given.copy())
        self._save(ctx, given, parts, output)
        return output

    def of_eager_call(self, ctx: Any, *douts: Any) -> tuple[Any, ...]:
        flags = ctx.needs_input_grad
        wanted = {name: (place, rebuild) for name, place, rebuild in ctx.forms if True in flags[place]}
        gradients: list[Tensor | None] = [None] * len(flags)
        for name, found in self._derive(ctx, wanted, douts, is_eager=True).items():
            if found is not None:
                place, rebuild = wanted[name]
                gradients[place] = found.unbind() if rebuild is list else _several(found)
        return tuple(gradients)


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


def _as_input(name: str, gradient: Any, wanted: Any, layout: str | None) -> Any:
    """A list, for an input that is one."""
    if KINDS[name] is WEIGHTS:
        return unstack(gradient, layout, wanted)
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
