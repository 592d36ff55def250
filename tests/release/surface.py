"""Describes what this checkout offers, in the form in which a release's JSON file pins it."""

import inspect
import json
from dataclasses import fields

import typer
import yaml

from fixtures import ROOT
from megaplato import Chatbot
from megaplato.cli.app import app
from megaplato.config import Config, ObjectiveConfig, dotted
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of

STORED = ROOT / "tests/stored/1"  # the pinned command lines are run there


def command_named(name):
    """Returns None if there is no such command."""
    found = typer.main.get_command(app)
    for word in name.split():
        found = getattr(found, "commands", {}).get(word)
    return found


def arguments_of(command):
    """Returns how many words each positional argument takes, in order."""
    return [each.nargs for each in command.params if each.param_type_name == "argument"]


def options_of(command):
    """Returns how each spelling of each option is used."""
    options = {}
    for each in command.params:
        if each.param_type_name == "option":
            usage = {"flag": bool(each.is_flag), "repeatable": each.multiple, "required": each.required}
            usage["default"] = json.loads(json.dumps(each.default, default=str))
            options |= dict.fromkeys([*each.opts, *each.secondary_opts], usage)
    return options


def keys_in(train_help):
    return dict(dotted(yaml.safe_load(train_help[train_help.index("\nmodel:\n") :])))


def keys_of_first_record(json_output):
    first, _ = json.JSONDecoder().raw_decode(json_output)
    return list(first[0] if isinstance(first, list) else first)


def metrics_of(objective_name):
    config = Config()
    spec = ModelSpec.of(config.model, config.data.sample_layout, 100, ObjectiveConfig(objective_name))
    objective = objective_of(spec)
    return list(objective.metrics(dict.fromkeys(objective.sums, 1.0)))


def parameters_of(method):
    parameters = inspect.signature(getattr(Chatbot, method)).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in parameters]


def defaults_of(dataclass):
    return {each.name: repr(each.default) for each in fields(dataclass)}
