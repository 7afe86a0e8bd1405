"""Lists what a release promises. `python -m tests.support.promises` prints that, to be stored with it."""

import inspect
import json
import pkgutil
from importlib import import_module

import tpustack.components
from tpustack.config import workspace
from tpustack.config.loading import parse_stack_config
from tpustack.config.stack import StackConfig
from tpustack.tasks import namespace


def parameters(function):
    """With a `=` after each that may be left out."""
    found = inspect.signature(function).parameters.values()
    return [each.name + "=" * (each.default is not each.empty) for each in found]


def _members(name, value):
    if inspect.isclass(value):
        is_exception = issubclass(value, Exception)
        yield name, [] if is_exception or value is StackConfig else parameters(value)
        for member, inner in vars(value).items():
            if not member.startswith(("_", "model_")):
                yield f"{name}.{member}", parameters(inner) if inspect.isfunction(inner) else []
    else:
        yield name, parameters(value) if callable(value) else []


def _names():
    components = [f"components.{each.name}" for each in pkgutil.iter_modules(tpustack.components.__path__)]
    for module in (import_module(f"tpustack.{each}") for each in ["catalog", "errors", *components]):
        for name, value in vars(module).items():
            is_its_own = getattr(value, "__module__", None) == module.__name__
            is_its_constant = name.isupper() and f"\n{name}" in inspect.getsource(module)
            if not name.startswith("_") and (is_its_own or is_its_constant):
                yield from _members(f"{module.__name__}:{name}", value)
    yield from _members("tpustack.config:StackConfig", StackConfig)
    yield from _members("tpustack.config:parse_stack_config", parse_stack_config)


def flags():
    return {
        f"{name} {'/'.join(each.names)}": each.default
        for name, task in namespace.tasks.items()
        for each in task.get_arguments()
    } | dict.fromkeys(namespace.tasks)


def config_keys():
    schema = StackConfig.model_json_schema()
    sections = {"stack": schema, **schema["$defs"]}
    keys = [f"{name} {key}" for name, section in sections.items() for key in section.get("properties", {})]
    return keys + [f"tpustack.yaml {key}" for key in workspace.KEYS]


if __name__ == "__main__":
    print(json.dumps({"names": dict(_names()), "flags": flags(), "configKeys": config_keys()}))
