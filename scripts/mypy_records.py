"""A mypy plugin: `Record.but` takes the fields of its record, with their types, and nothing else."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT
from mypy.plugin import MethodSigContext, Plugin
from mypy.typeops import type_object_type
from mypy.types import CallableType, FunctionLike, Instance

_RECORD = "llm_parity.records.base.Record"


def _signature_of_but(context: MethodSigContext) -> FunctionLike:
    record = context.type
    if not isinstance(record, Instance) or not record.type.has_base(_RECORD):
        return context.default_signature
    constructor = type_object_type(record.type, lambda name: context.api.named_generic_type(name, []))
    if not isinstance(constructor, CallableType):
        return context.default_signature
    return context.default_signature.copy_modified(
        arg_types=constructor.arg_types,
        arg_names=constructor.arg_names,
        arg_kinds=[ARG_NAMED_OPT] * len(constructor.arg_types),
    )


class RecordPlugin(Plugin):
    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], FunctionLike] | None:
        return _signature_of_but if fullname.endswith(".but") else None


def plugin(version: str) -> type[Plugin]:
    return RecordPlugin
