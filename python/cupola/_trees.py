"""Makes the containers that models take and return known to PyTorch's pytrees, by name and without pickle."""

import functools
import importlib
import json
import sys
from typing import Any

import torch.fx._pytree as fx_pytree
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from cupola._errors import UnavailableError, UnsupportedError


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def register_caches() -> None:
    """Hugging Face's decoders return cache objects, which export rejects until they are pytrees."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches is None:
        return
    if caches.DynamicCache not in pytree.SUPPORTED_NODES:
        importlib.import_module("transformers.integrations.executorch").register_dynamic_cache_export_support()
    pair = caches.EncoderDecoderCache
    if pair not in pytree.SUPPORTED_NODES:
        fields = ("self_attention_cache", "cross_attention_cache")

        def parts(cache: Any, *_: Any) -> list[Any]:
            return [getattr(cache, field) for field in fields]

        pytree.register_pytree_node(
            pair,
            lambda cache: (parts(cache), None),
            lambda values, _: pair(*values),
            serialized_type_name=_name_of(pair),
            flatten_with_keys_fn=lambda cache: ([(pytree.GetAttrKey(f), getattr(cache, f)) for f in fields], None),
        )
        fx_pytree.register_pytree_flatten_spec(pair, parts)


def _give_name(kind: type) -> None:
    """PyTorch can serialise a structure only where each of its types has a name."""
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    if known is None and pytree.is_namedtuple_class(kind):
        pytree._register_namedtuple(kind, serialized_type_name=_name_of(kind))
    elif known is not None and known.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        pytree.SUPPORTED_SERIALIZED_TYPES[kind] = known._replace(serialized_type_name=_name_of(kind))
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[_name_of(kind)] = kind


def name_types(structure: pytree.TreeSpec) -> None:
    for kind in (structure.type, structure.context):
        if isinstance(kind, type):
            _give_name(kind)
    for child in structure.children():
        name_types(child)


def name_signature_types(program: ExportedProgram) -> None:
    for entry in program.module_call_graph:
        if entry.signature is not None:
            name_types(entry.signature.in_spec)
            name_types(entry.signature.out_spec)


def _find(name: str) -> None:
    if name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return
    parts = name.split(".")
    # A file must not be able to run code, so it can make us import nothing but this one library.
    if parts[0] == "transformers" and "__main__" not in parts:
        try:
            importlib.import_module(".".join(parts[:-1]))
        except ImportError as error:
            raise UnavailableError(f"the engine's signature uses {name}, which cannot be imported: {error}") from error
        # That imports all of the library's modelling code, which output classes do without.
        if parts[1:2] == ["cache_utils"]:
            register_caches()
    for split in range(1, len(parts)):
        module: Any = sys.modules.get(".".join(parts[:split]))
        kind = functools.reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), parts[split:], module)
        if isinstance(kind, type):
            _give_name(kind)
    if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        raise UnavailableError(f"the engine's signature uses {name}: import the module that defines it before loading")


def _find_types(node: dict[str, Any]) -> None:
    if node["type"] is None:
        return
    # PyTorch would import whatever module these name.
    if node["type"] == "collections.defaultdict" or "__enum__" in json.dumps(_parsed(node["context"])):
        raise UnsupportedError("an engine whose signature has a defaultdict or enum keys cannot be loaded")
    _find(node["context"] if node["type"] == "collections.namedtuple" else node["type"])
    for child in node["children_spec"]:
        _find_types(child)


def _parsed(context: Any) -> Any:
    try:
        return json.loads(context)
    except (TypeError, ValueError):
        return context


def loads(text: str) -> pytree.TreeSpec:
    _find_types(json.loads(text)[1])
    return pytree.treespec_loads(text)
