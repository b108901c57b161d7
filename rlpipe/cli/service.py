"""The commands that put the champion into service: `host`, `connect` and `review`."""

import importlib.util
import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from rlpipe.cli.options import Target
from rlpipe.cli.reply import Reply
from rlpipe.cli.terminal import printable
from rlpipe.config.control import ControlPipeline
from rlpipe.errors import InputError, install_hint
from rlpipe.operations.stopping import until_stopped
from rlpipe.progress import routed_to
from rlpipe.serving.exporting import exported
from rlpipe.serving.follower import Candidates, Follower
from rlpipe.serving.step_log import StepLog
from rlpipe.store.store import open_store
from rlpipe.text import count


def host(
    target: Target,
    *,
    port: Annotated[int, Parameter(help="0 takes a free one.")] = 8000,
    address: Annotated[
        str,
        Parameter(name=["--host", "--address"], help="Any but loopback needs RLPIPE_TOKEN."),
    ] = "127.0.0.1",
) -> Reply:
    settings = _settings(target)

    from rlpipe.serving.host import build_app, listen, serve
    from rlpipe.serving.requests import token_for

    token = token_for(address)

    def answer(follower: Follower, log: StepLog) -> None:
        serve(build_app(settings, follower, log, token), listener)

    with listen(address, port) as listener:
        return _in_service(answer, settings, target, "never")


def connect(
    target: Target,
    *,
    write: Annotated[
        bool, Parameter(help="Take control while the plant's enable tag is on.")
    ] = False,
    candidate: Annotated[
        bool,
        Parameter(
            help="Shadow the candidate that waits for approval, even where there is a champion.",
            show_default=False,
        ),
    ] = False,
) -> Reply:
    settings = _settings(target)
    if (opcua := settings.service.opcua) is None:
        raise InputError(
            "The pipeline file names no server. Add, for example: service: {opcua: {url: "
            "opc.tcp://plc:4840, nodes: {temp: ns=2;s=TT101, valve: ns=2;s=TV101}}}"
        )
    if write and candidate:
        raise InputError("A candidate can only be a shadow. Approve it, and then use --write.")
    if write and not (opcua.enable and opcua.heartbeat):
        raise InputError(
            "--write needs service.opcua.enable and service.opcua.heartbeat, by which the plant "
            "gives control and takes it back."
        )
    if importlib.util.find_spec("asyncua") is None:
        raise InputError(f"`rlpipe connect` needs asyncua. {install_hint('opcua')}")

    import asyncio

    from rlpipe.serving.opcua.connector import Connector

    def control(follower: Follower, log: StepLog) -> None:
        asyncio.run(Connector(settings, follower, log, write).run())

    logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # The connector says what matters.
    shadowed: Candidates = "first" if candidate else "without a champion"
    return _in_service(control, settings, target, "never" if write else shadowed)


def review(target: Target) -> Reply:
    run = target.open()

    from rlpipe.operations.service import check_service

    if (found := check_service(run, act=False)) is None:
        raise InputError(
            "The folder of `service.log` holds no step of a policy. `rlpipe host` and `rlpipe "
            "connect` write them."
        )
    return Reply(found, found.reason, f"Report: {found.report}")


def _settings(target: Target) -> ControlPipeline:
    settings = target.settings()
    if not isinstance(settings, ControlPipeline):
        raise InputError(f"`kind: {settings.kind}` cannot be served here. See `rlpipe export`.")
    return settings


class _Dated(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        warning = "Warning: " if record.levelno >= logging.WARNING else ""
        return f"{self.formatTime(record)[:19]} {warning}{printable(record.getMessage())}"


def _in_service(
    work: Callable[[Follower, StepLog], None],
    settings: ControlPipeline,
    target: Target,
    candidates: Candidates,
) -> Reply:
    """Messages have a time, and one that cannot be written, as on a full disk, stops nothing."""
    store = open_store(settings.resolve(settings.store))
    export = partial(exported, target.pipeline, target.overrides)
    follower, log = Follower(settings, store, export, candidates), StepLog(settings)
    handler = logging.StreamHandler()
    handler.setFormatter(_Dated())
    with routed_to(handler), until_stopped(), log, follower:
        work(follower, log)
    data = {"log": log.folder, "logged": log.written, "lost": log.lost}
    logged = f" {count(log.written, 'step')} logged in {log.folder}." if log.written else ""
    lost = f" {count(log.lost, 'step')} could not be logged." if log.lost else ""
    return Reply(data, f"Stopped.{logged}{lost}", status=1 if log.lost else 0)
