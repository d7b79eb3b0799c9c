"""Gives a public function its body, which puts its arguments in the order of the table.

The body is written as source when the package is imported, as a dataclass's `__init__` is. A call
then looks up no name, and a tracer sees ordinary code. For `topk` it is:

    def topk(scores, k, *, lengths, values, indices, engine):
        adapter = adapter_for(scores, "scores")
        tensors, options = (values, indices, scores, lengths,), (engine, k,)
        outputs = adapter.run(operation, tensors, options)
        return outputs[:2]
"""

import inspect
import linecache
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._adapter import adapter_for  # noqa: F401
from .._operation import OPERATIONS, Operation, Values

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Where tensors cannot be written, the new values of the caller's other outputs follow the results.
_SOURCE = """\
def make(operation, convert):
    def pack({names}):
        {converts}
        return {tensors}, {options}

    def {name}({signature}):
        adapter = adapter_for({first}, "{first}")
        {converts}
        tensors, options = {tensors}, {options}
        outputs = adapter.run(operation, tensors, options)
        if {has_others} and adapter.IMMUTABLE:
            given = new_values(outputs, tensors, {count})
            if given:
                return outputs[:{count}] + given
        return {results}

    return pack, {name}
"""


def bound(
    *returns: str, convert: Callable[..., Values] | None = None
) -> Callable[[_Function], _Function]:
    """Decorates a signature that has the name of an operation, and no body.

    Args:
        returns: The first outputs, which the function returns. If the next is `x` and there is an
            option `return_x`, that adds it.
        convert: Takes the arguments that its parameters name, and returns their replacements.
    """

    def decorate(declared: Any) -> Any:
        operation = OPERATIONS[declared.__name__]
        parameters = inspect.signature(declared).parameters
        _check(operation, parameters, returns)
        source = _source(operation, parameters, returns, convert)
        file = f"<{operation.public_name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        scope: dict[str, Any] = {}
        exec(compile(source, file, "exec"), globals(), scope)
        pack, function = scope["make"](operation, convert)
        operation.returns, operation.pack = returns, pack if convert else None
        # Not `functools.wraps`: a tracer that reads source would follow it to the empty body.
        for part in ("doc", "module", "qualname", "annotations", "defaults", "kwdefaults"):
            setattr(function, f"__{part}__", getattr(declared, f"__{part}__"))
        return function

    return decorate


def new_values(outputs: Values, tensors: Values, first: int) -> Values:
    """Of the outputs from `first` on that the caller gave."""
    return tuple([outputs[at] for at in range(first, len(outputs)) if tensors[at] is not None])


def _check(
    operation: Operation, parameters: Mapping[str, inspect.Parameter], returns: tuple[str, ...]
) -> None:
    defaults = dict(zip(operation.options, operation.defaults, strict=True))
    wrong = [name for name in defaults if name not in parameters]
    for name, parameter in parameters.items():
        is_known = name in defaults or name in operation.tensors
        if not is_known or parameter.default not in (parameter.empty, defaults.get(name)):
            wrong.append(name)
    if wrong or returns != operation.outputs[: len(returns)]:
        raise TypeError(f"{operation.public_name} and the table differ in {wrong or returns}")


def _source(
    operation: Operation,
    parameters: Mapping[str, inspect.Parameter],
    returns: tuple[str, ...],
    convert: Callable[..., Values] | None,
) -> str:
    def packed(names: tuple[str, ...]) -> str:
        return f"({', '.join(name if name in parameters else 'None' for name in names)},)"

    count, others = str(len(returns)), operation.outputs[len(returns) :]
    results = {0: "None", 1: "outputs[0]"}.get(len(returns), f"outputs[:{count}]")
    if others and (flag := f"return_{others[0]}") in parameters:
        results = f"outputs[:{len(returns) + 1}] if {flag} else {results}"
        count = f"({len(returns) + 1} if {flag} else {count})"
    converted = ", ".join(inspect.signature(convert).parameters) if convert else ""
    bare = [inspect.Parameter(p.name, p.kind) for p in parameters.values()]
    return _SOURCE.format(
        name=operation.name,
        names=", ".join(parameters),
        signature=str(inspect.Signature(bare))[1:-1],
        first=operation.inputs[0],
        converts=converted and f"{converted} = convert({converted})",
        tensors=packed(operation.tensors),
        options=packed(operation.options),
        has_others=any(name in parameters for name in others),
        count=count,
        results=results,
    )
