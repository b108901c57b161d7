"""The commands on a pipeline's versions: `policies`, `rollback`, `hold`, `release`, `export`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rlpipe.cli.options import Target
from rlpipe.cli.reply import Reply, table
from rlpipe.errors import InputError
from rlpipe.operations.service import release_service
from rlpipe.pipeline import named_policy
from rlpipe.store.registry_records import Entry, Ledger, Version
from rlpipe.text import number

Reason = Annotated[str, Parameter(help="Why, for the history.")]
_HISTORY_SHOWN = 10
_WHEN = "%Y-%m-%d %H:%M"


def policies(target: Target) -> Reply:
    registry = target.open().registry
    ledger = registry.repair()
    data = {
        "champion": ledger.champion,
        "on_hold": ledger.hold is not None,
        "versions": [
            {"version": version.number, "state": _state(version, ledger)}
            | version.model_dump(exclude={"number"})
            | {"policy": registry.location_of(version)}
            for version in ledger.versions
        ],
        "history": ledger.history,
    }
    if not ledger.history:
        return Reply(data, f"No policy of {registry.name!r} has been judged yet.")
    versions = table(
        ["version", "state", "promoted (UTC)", "score", "from"],
        (
            (
                version.number,
                _state(version, ledger),
                f"{version.at:{_WHEN}}",
                number(version.score) + ("" if version.method == "rollout" else " (estimate)"),
                version.origin or "outside the store",
            )
            for version in ledger.versions
        ),
    )
    shown = ledger.history[-_HISTORY_SHOWN:]
    lines = [f"{entry.at:{_WHEN}}  {entry.reason}" for entry in shown]
    if earlier := len(ledger.history) - len(shown):
        lines.insert(0, f"({earlier} earlier entries are in --json.)")
    if ledger.versions and ledger.champion is None:
        lines += ["", "There is no champion: the baseline is in charge."]
    if ledger.hold:
        lines += ["", "Promotions are on hold until `rlpipe release`."]
    return Reply(data, versions if ledger.versions else "No version yet.", "", *lines)


def rollback(
    target: Target,
    *,
    to: Annotated[
        int | Literal["baseline"] | None,
        Parameter(
            help="The version to restore, or `baseline` for no champion. Default: the one the "
            "champion replaced.",
            show_choices=False,
        ),
    ] = None,
    reason: Reason = "",
) -> Reply:
    registry = target.open().registry
    entry = registry.rollback(to, reason)
    policy = None if entry.champion is None else registry.version(entry.champion).policy
    data = {"version": entry.champion, "policy": policy, "reason": entry.reason}
    return Reply(data, entry.reason)


def hold(target: Target, *, reason: Reason = "") -> Reply:
    return _switched(target.open().registry.set_hold(True, reason))


def release(target: Target, *, reason: Reason = "") -> Reply:
    run = target.open()
    entry = run.registry.set_hold(False, reason)
    entry.reason += release_service(run)
    return _switched(entry)


def export(
    target: Target,
    *,
    out: Annotated[
        Path | None,
        Parameter(help="Default: policy.onnx, or for a language model the folder `policy`."),
    ] = None,
    version: Annotated[int | None, Parameter(help="Default: the champion.")] = None,
    source: Annotated[
        str | None,
        Parameter(name="--from", help="A candidate's checkpoint, which is not promoted by this."),
    ] = None,
) -> Reply:
    run = target.open()
    if source is None:
        chosen = run.registry.version(version)
        version = chosen.record.number
        policy, what = chosen.policy, f"Version {version}"
    elif version is None:
        policy, what = named_policy(run, source).path, source
    else:
        raise InputError("Give either --from or --version.")
    out = (out or Path(run.kind.export_name)).expanduser().absolute()
    if out.exists() and out.samefile(policy):
        raise InputError(f"{out} is the checkpoint itself. Choose another --out.")
    try:
        run.kind.export(policy, out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return Reply({"path": out, "version": version}, f"{what} is exported to {out}.")


def _state(version: "Version", ledger: "Ledger") -> str:
    if version.number == ledger.champion:
        return "champion"
    return "rolled back" if version.rolled_back else "replaced"


def _switched(entry: "Entry") -> Reply:
    return Reply({"on_hold": entry.event == "hold", "reason": entry.reason}, entry.reason)
