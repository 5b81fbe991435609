"""From dataclasses of options to the signatures that Typer reads."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from typing import Annotated, TypeVar, get_args, get_origin

from pyro_ib.cli.table_options import Reading

Command = TypeVar("Command", bound=Callable[..., None])


def parameters_of(options: type[Reading], command: str, unused: Collection[str] = ()) -> list[Parameter]:
    """Return the options that a command takes: the class's own first, and then those that it inherits."""
    by_name = {each.name: each for each in fields(options)}
    names = dict.fromkeys(name for base in options.__mro__ for name in inspect.get_annotations(base))
    offered = [by_name[name] for name in names if name in by_name and name not in unused]
    parameters = [
        _parameter(each)
        for each in offered
        if get_origin(each.type) is Annotated and each.metadata.get("command", command) == command
    ]
    return sorted(parameters, key=lambda parameter: not is_required(parameter))


def _parameter(field: Field) -> Parameter:
    default = Parameter.empty if field.default is MISSING else field.default
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=field.type)


def is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def merged(choices: Iterable[list[Parameter]]) -> list[Parameter]:
    """Return every parameter of several signatures. One that only some of them require becomes optional."""
    signatures = [{parameter.name: parameter for parameter in each} for each in choices]
    union = {name: parameter for signature in signatures for name, parameter in signature.items()}
    shared = [each for name, each in union.items() if all(name in signature for signature in signatures)]
    particular = [
        _optional(each) if is_required(each) else each for each in union.values() if each not in shared
    ]
    return particular + shared


def _optional(parameter: Parameter) -> Parameter:
    kind, option = get_args(parameter.annotation)
    return parameter.replace(default=None, annotation=Annotated[kind | None, option])


def taking(parameters: list[Parameter]) -> Callable[[Command], Command]:
    """Give a command these parameters, in place of its ``**given``."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        setattr(command, "__signature__", inspect.Signature(own + parameters))  # noqa: B010 (unknown to mypy)
        command.__annotations__ = {each.name: each.annotation for each in own + parameters}
        return command

    return decorate
