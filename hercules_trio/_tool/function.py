"""Tools that are made from Python functions.

`FunctionTool` awaits a coroutine function, and `ThreadTool` calls a plain function in a thread.
Both get their description, JSON Schema and argument validation from `Signature`, which inspects the
function and leaves the handling of types to `_schema/`.
"""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Generic, ParamSpec, TypeVar

import msgspec

from .._limits.context import LoopContext
from .._schema.adapter import Parameter, Unenforceable
from .._schema.json_values import as_json
from .._schema.types import adapter_for, adapter_for_parameters
from .._types.attachment import Attachment
from .._types.errors import ToolError
from .._types.limits import check_count
from .._util.errors import ConfigError
from .threads import Threads
from .tool import Tool

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_THREADS = 32

_encode = msgspec.json.Encoder().encode
# The part of a docstring that describes the parameters, in Google, NumPy or Sphinx style.
_PARAMETER_SECTIONS = re.compile(
    r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t]+.*\n?|\n)*"
    r"|^Parameters\n-+\n(?:(?!.*\n-+$).+\n?|\n)*"
    r"|^:(?:param|type) .*\n?(?:[ \t]+.*\n?)*",
    re.MULTILINE,
)


def returns_wait(function: object) -> bool:
    """Whether a function's return annotation names `Wait`. The annotation may be only a string."""
    annotation = getattr(function, "__annotations__", {}).get("return")
    return re.search(r"\bWait\b", str(annotation)) is not None


class FunctionTool(Tool, Generic[P, R]):
    """A coroutine function as a tool. Calling the tool object calls the function directly."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **settings: Any,
    ) -> None:
        name = name or getattr(function, "__name__", None)
        if name is None or name == "<lambda>":
            raise ConfigError(f"{function!r} has no name: pass tool(function, name=...)")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"tool {name} is a generator; return its values as a list")
        self.function = function
        self.signature = Signature(function, name)
        description = self.signature.description if description is None else description
        super().__init__(name, description, self.signature.parameters, **settings)
        functools.update_wrapper(self, function, updated=())
        if returns_wait(function):
            self.waits = True

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.signature.bind(arguments)

    def bound_as_json(self, bound: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        shown: dict[str, Any] = as_json(self.signature.by_schema_keys(bound), arguments)
        return shown

    def runs_as(self) -> str:
        return "a function"

    def result_schema(self) -> dict[str, Any] | None:
        return None if self.waits else self.signature.result_schema

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        if parameter := self.signature.context_parameter:
            bound[parameter] = ctx
        function: Callable[..., Any] = self.function
        return await function(**bound)


class ThreadTool(FunctionTool[P, R]):
    """A plain function as a tool, which runs in a thread.

    A cancelled call leaves its thread running, and `Result.abandoned` then names the tool.
    """

    def __init__(self, function: Callable[P, R], *, max_threads: int, **settings: Any) -> None:
        super().__init__(function, **settings)
        check_count(f"max_threads of tool {self.name}", max_threads, least=1)
        self._threads = Threads(self.name, max_threads)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # Checked here so that a call which cannot get a thread is refused before it is charged.
        self._threads.check_capacity()
        return super().bind(arguments)

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        if parameter := self.signature.context_parameter:
            bound[parameter] = ctx
        value = await self._threads.run(functools.partial(self.function, **bound))
        # A plain decorator can hide that the function under it is async.
        return await value if inspect.iscoroutine(value) else value


def is_async(function: Callable[..., Any]) -> bool:
    """Whether this is a coroutine function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class Signature:
    """The description, JSON Schema and argument validator of a function.

    A `LoopContext` parameter, and any keyword that `functools.partial` has fixed, is hidden from
    the model. Raises `ConfigError`, naming the tool `name`, if a model could not call the function.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        source = _underlying_function(function)
        self._source = source
        self.description, descriptions = _read_docstring(_docstring_of(function, source))
        # The parameter that receives the `LoopContext`, if there is one.
        self.context_parameter: str | None = None
        hints = _hints_of(source, name)
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        fields: list[Parameter] = []
        for parameter in _parameters_of(function, name):
            _check_parameter(parameter, name)
            hint = hints.get(parameter.name, Any)
            if hint is LoopContext:
                self.context_parameter = parameter.name
            elif parameter.name not in fixed:
                fields.append(Parameter(parameter.name, hint, parameter.default))
        try:
            self.parameters, self._decode = adapter_for_parameters(fields)
        except Unenforceable as error:
            raise ConfigError(f"tool {name}: a parameter cannot be enforced: {error}") from None
        except (TypeError, NameError) as error:
            # Drop the validation library's advice, which is not about tools.
            cause = re.split(r" (?:Please|requires either)", str(error))[0]
            raise ConfigError(f"tool {name}: a parameter has no JSON form: {cause}") from None
        # The schema's key for each parameter. A parameter may appear in the schema under an alias,
        # so the two are paired by position.
        self._keys: dict[str, str] = {}
        for field, (key, schema) in zip(
            fields, self.parameters["properties"].items(), strict=False
        ):
            self._keys[field.name] = key
            if field.name in descriptions:
                schema.setdefault("description", descriptions[field.name])

    @functools.cached_property
    def result_schema(self) -> dict[str, Any] | None:
        """The schema of the return annotation, or `None` if that is missing or has no JSON form."""
        original = inspect.unwrap(self._source)
        try:
            holder = types.SimpleNamespace(
                __annotations__={"it": original.__annotations__["return"]}
            )
            hint = typing.get_type_hints(holder, getattr(original, "__globals__", {}))["it"]
            # A script gets bytes as text, and only the label of an attachment.
            parts = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
            if all(it in (str, bytes, Attachment) for it in parts):
                return {"type": "string"}
            return adapter_for(hint).schema
        except Exception:
            return None

    def by_schema_keys(self, bound: dict[str, Any]) -> dict[str, Any]:
        """Return the result of `bind` with the keys that the model knows, in the schema's order."""
        return {key: bound[name] for name, key in self._keys.items() if name in bound}

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validate and convert arguments. The values are copies, so a tool may change them."""
        try:
            bound: dict[str, Any] = self._decode(_encode(arguments))
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError) as error:
            raise ToolError(f"bad arguments: {error}") from None
        except Exception as error:
            # From a check in a parameter's own type, such as an `assert` in `__post_init__`.
            raise ToolError(f"bad arguments: a check failed with {type(error).__name__}") from None
        return bound


def _underlying_function(function: Callable[..., Any]) -> Any:
    """Find the function that has the annotations, behind a partial or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function) or hasattr(function, "__wrapped__"):
        return function
    return type(function).__call__


def _parameters_of(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        raise ConfigError(f"tool {name} has no signature; wrap it in a function") from None


def _check_parameter(parameter: inspect.Parameter, name: str) -> None:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ConfigError(
            f"tool {name}: a model passes arguments by name, so {parameter} cannot be"
        )
    if parameter.name == "self" and parameter.annotation is parameter.empty:
        raise ConfigError(f"tool {name}: to use a method, pass tool(instance.{name})")


def _hints_of(function: Any, name: str) -> dict[str, Any]:
    """Resolve the annotations of the parameters.

    The return annotation is left out, because its type may be imported only for type checkers.
    """
    original = inspect.unwrap(function)
    annotations = dict(getattr(original, "__annotations__", {}))
    annotations.pop("return", None)
    scope = {"LoopContext": LoopContext, **getattr(original, "__globals__", {})}
    # The `Deps` in `LoopContext[Deps]` may also be imported only for type checkers, so such an
    # annotation is reduced to `LoopContext` before it is resolved.
    annotations |= {key: LoopContext for key, it in annotations.items() if _is_context(it, scope)}
    holder = types.SimpleNamespace(__annotations__=annotations)
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)
    except Exception as error:
        raise ConfigError(
            f"tool {name}: an annotation cannot be resolved ({error}); "
            "define or import that type at the top of the module"
        ) from None


def _is_context(hint: Any, scope: dict[str, Any]) -> bool:
    """Whether an annotation is `LoopContext`, possibly subscripted, optional or `Annotated`.

    `hint` may still be a string. It is then evaluated with a placeholder for each unknown name.
    """
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        try:
            found = eval(hint, scope, _ScopeWithUnknownNames(scope))
        except Exception:
            return False
        return found != hint and _is_context(found, scope)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType, Annotated):
        return any(_is_context(it, scope) for it in arguments[: 1 if origin is Annotated else None])
    return hint is LoopContext or origin is LoopContext


class _UnknownType(type):
    """A placeholder type with any attribute or subscript, so that `models.Deps[int]` evaluates."""

    def __getattr__(cls, name: str) -> "_UnknownType":
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: object) -> "_UnknownType":
        return cls


class _ScopeWithUnknownNames(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return _UnknownType(name, (), {})


def _docstring_of(function: Any, source: Any) -> str:
    """Return the docstring. A callable object uses that of its `__call__`, or else of its class."""
    if source is type(function).__call__:
        return inspect.cleandoc(source.__doc__ or type(function).__doc__ or "")
    return inspect.getdoc(source) or ""


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Split a docstring into the tool's description and the descriptions of its parameters."""
    if "\n" not in text:
        return text, {}
    import docstring_parser

    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    descriptions = {
        p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description
    }
    if not descriptions:
        return text, {}
    # Other sections stay in the description, since the model should read notes and warnings too.
    return _PARAMETER_SECTIONS.sub("", text).strip(), descriptions
