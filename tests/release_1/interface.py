"""Describe the public interface as plain data, so that one release can be compared with another."""

import inspect
from importlib import import_module

from pydantic import TypeAdapter

from probestack.cli import build_app
from probestack.config.experiment import Experiment

MODULES = "probestack", "probestack.flows", "probestack.train", "probestack.evaluate"


def describe_interface():
    return {"flags": flags(), "signatures": signatures(), "experiment": experiment_keys()}


def flags():
    """Map "command flag" to its position, whether it is required, its default and its choices."""
    app, found = build_app(), {}
    for command in (name for name in app if not name.startswith("-")):
        for argument in app[command].assemble_argument_collection():
            if argument.children:
                continue
            field = argument.field_info
            facts = {
                "position": argument.index,
                "required": argument.required,
                "default": None if field.default is field.empty else repr(field.default),
                "is_switch": argument.is_flag(),
                "choices": list(argument.get_choices() or ()),
            }
            found |= {f"{command} {name}": facts for name in argument.names}
    return found


def signatures():
    """Map each public function, class and member to its parameters, or to None if it has none."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            exported, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(exported):
                found[path] = _parameters(exported)
                continue
            found[path] = None
            for member in (member for member in vars(exported) if not member.startswith("_")):
                found[f"{path}.{member}"] = _parameters(getattr(exported, member))
    return found


def _parameters(function):
    if not inspect.isroutine(function):
        return None
    return [
        str(parameter.replace(annotation=parameter.empty)) + f" ({parameter.kind.description})"
        for parameter in inspect.signature(function).parameters.values()
    ]


def experiment_keys():
    """List the dotted path of every key of an experiment file."""
    schema = TypeAdapter(Experiment).json_schema()

    def keys(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for name, child in node.get("properties", {}).items():
            yield f"{path}{name}"
            yield from keys(child, f"{path}{name}.")
        children = [*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")]
        for child in children:
            if isinstance(child, dict):
                yield from keys(child, path)

    return sorted(set(keys(schema, "")))
