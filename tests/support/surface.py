"""The names that a release offers, as plain data: functions, commands, settings and flows."""

import importlib
import inspect
from pathlib import Path

import yaml

import rlpipe
from rlpipe.cli.app import COMMANDS, build_app
from rlpipe.config import schema
from rlpipe.config.document import dotted
from rlpipe.config.kinds import KINDS, pipeline_class

FLOWS = [
    "rlpipe.flows.pipeline.offline_to_online",
    "rlpipe.flows.pipeline.retrain",
    "rlpipe.flows.sweep.sweep",
    "rlpipe.flows.members.sweep_member",
]
"""A Prefect server stores these paths."""


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        position = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}: {each.name}{position}{default}"


def _python():
    for name in rlpipe.__all__:
        yield name
        if inspect.isfunction(offered := getattr(rlpipe, name)):
            yield from _parameters(name, offered)


def _commands():
    app = build_app()
    for target, _ in (command for group in COMMANDS.values() for command in group):
        name = target.partition(":")[2]
        for argument in app[name].assemble_argument_collection():
            yield from (f"{name} {option}" for option in argument.names)


def _settings():
    for kind in KINDS:
        root = pipeline_class(kind)
        for path in schema.all_paths(root):
            yield f"{kind}: {dotted(path)}"
            for choice in schema.choices_among(schema.types_at(root, path)):
                yield f"{kind}: {dotted(path)} = {choice}"


def _flows():
    for path in FLOWS:
        module, _, name = path.rpartition(".")
        flow = getattr(importlib.import_module(module), name)
        yield from _parameters(f"{path} ({flow.name})", flow.fn)
    file = Path(__file__).parents[2] / "prefect.yaml"
    for each in yaml.safe_load(file.read_text())["deployments"]:
        yield f"deployment {each['name']} of {each['entrypoint']}"


def surface():
    parts = {"python": _python, "commands": _commands, "settings": _settings, "flows": _flows}
    return {name: sorted(set(part())) for name, part in parts.items()}
