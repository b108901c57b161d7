"""The commands, and how each outcome becomes text and an exit status."""

import traceback
from collections.abc import Sequence
from typing import TextIO

from cyclopts import App, CycloptsError, Group, Parameter

from rlpipe.cli import terminal
from rlpipe.cli.reply import Reply
from rlpipe.errors import InputError, RlpipeError, describe
from rlpipe.operations.stopping import Terminated, interrupted_by_sigterm

# A command's module is imported only when it is used, which keeps `--help` quick.
COMMANDS: dict[str, list[tuple[str, str]]] = {
    "Start": [
        ("stages:init", "Write a pipeline file, for your log or with a small sample."),
        ("stages:run", "Run every stage in order, reusing what has not changed."),
    ],
    "One stage": [
        ("stages:ingest", "Turn the logs into a checked dataset."),
        ("stages:fit", "Learn a simulator from the dataset."),
        ("stages:pretrain", "Learn a policy from the dataset."),
        ("stages:finetune", "Improve the pretrained policy in the environment."),
        ("stages:validate", "Score the trained policies and the champion."),
        ("stages:promote", "Send the validated policy to the gate."),
    ],
    "Logs": [
        ("data:inspect", "Describe and check a log, and train nothing."),
        ("stages:predict", "Fill in a plan's readings, from the model of the log."),
        ("data:record", "Write a log from a policy or from random actions."),
        ("data:convert", "Write a log out as Minari or in another format."),
    ],
    "Policies": [
        ("registry:policies", "List the versions and the history of verdicts."),
        ("registry:rollback", "Go back to an earlier version, or to the baseline."),
        ("registry:hold", "Put promotions on hold."),
        ("registry:release", "Allow promotions again."),
        ("registry:export", "Write the champion or a candidate in a form that needs no rlpipe."),
    ],
    "Service": [
        ("service:host", "Serve the champion over HTTP."),
        (
            "service:connect",
            "Run the champion against an OPC UA server, as a shadow unless --write.",
        ),
        ("experiments:probe", "Plan test steps on the plant, and have the service make them."),
        ("experiments:trial", "Have the service measure a candidate against what runs today."),
        ("service:review", "Compare the service's real record with the baseline's."),
    ],
    "The store": [
        ("housekeeping:runs", "List runs with their state, settings and lineage."),
        ("housekeeping:gc", "Remove what no version, recent run or live run needs."),
    ],
    "Operate": [
        ("schedule:retrain", "Run, if there is anything new to learn from."),
        ("schedule:serve", "Retrain on a schedule, from this process."),
        ("schedule:deploy", "Retrain on a schedule, on a Prefect work pool."),
        ("schedule:sweep", "Compare settings over several seeds."),
    ],
}


def _worth_showing(default: object) -> str | None:
    return None if default is False or default in (None, "", ()) else str(default)


def build_app() -> App:
    app = App(
        name="rlpipe",
        help="From a controller's logs to a validated policy.",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=_worth_showing),
    )
    for position, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=position)
        for order, (target, summary) in enumerate(commands):
            app.command(f"rlpipe.cli.{target}", help=summary, group=group, sort_key=order)
    return app


def execute(arguments: Sequence[str], out: TextIO) -> int:
    """Carry out one command line, write its reply to `out` and return the exit status."""
    as_json, console = "--json" in arguments, terminal.console_on(out, 100)
    try:
        with interrupted_by_sigterm(), terminal.reporting():
            command, bound, _ = build_app().parse_args(
                arguments, console=console, print_error=False, exit_on_error=False
            )
            given = bound.arguments
            as_json = given["target"].json if "target" in given else given.get("json", False)
            if not isinstance(answer := command(*bound.args, **bound.kwargs), Reply):
                return 0
    except (InputError, CycloptsError) as error:
        answer = _failure(str(error), 2)
    except (RlpipeError, OSError) as error:
        answer = _failure(str(error), 1)
    except KeyboardInterrupt as error:
        how = "Stopped on SIGTERM" if isinstance(error, Terminated) else "Interrupted"
        answer = _failure(f"{how}. The same command goes on from here.", 1)
    except BaseException as error:
        traceback.print_exc()
        message = describe(error)
        if isinstance(error, SystemExit):  # From a simulator or a library. Its status may be 0.
            message = f"Code that rlpipe called raised SystemExit({error.code!r}) before the end."
        answer = _failure(message, 1)
    answer.write(out, as_json)
    return answer.status


def _failure(message: str, status: int) -> Reply:
    terminal.say(f"Error: {message}", style="red")
    return Reply({"error": message}, status=status)
