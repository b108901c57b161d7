"""The `service` section."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlpipe.config.base import (
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    defaults,
    is_url,
)
from rlpipe.config.data import Duration, Names


def _endpoint(url: str) -> str:
    if not url.startswith("opc.tcp://"):
        raise ValueError("should start with opc.tcp://")
    if "@" in url:
        raise ValueError(
            "must hold no user or password. Set RLPIPE_OPCUA_USER and RLPIPE_OPCUA_PASSWORD"
        )
    return url


def _local(folder: str) -> str:
    if is_url(folder):
        raise ValueError("should be a folder on the machine that serves")
    return folder


class SecuritySettings(Settings):
    """Certificates are DER or PEM files. RLPIPE_OPCUA_KEY_PASSWORD opens an encrypted key."""

    certificate: str
    """This client's, which the server must trust."""
    private_key: str
    """The key of that certificate."""
    server_certificate: str
    """Only a server that holds its key is talked to."""
    policy: Literal["Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss"] = (
        "Basic256Sha256"
    )
    """The security policy, which the server must offer."""
    mode: Literal["SignAndEncrypt", "Sign"] = "SignAndEncrypt"
    """Whether messages are encrypted too, or only signed."""


class OpcUaSettings(Settings):
    """The server of `rlpipe connect`. A node is written as `nsu=URI;s=TT101` or `ns=2;i=7`."""

    url: Annotated[str, AfterValidator(_endpoint)]
    """Its endpoint, such as `opc.tcp://plc:4840`."""
    nodes: Annotated[dict[str, str], Field(min_length=1)]
    """The node of each reading and action, by its name in the log. Further tags are only logged."""
    write: dict[str, str] = Field(default={})
    """The node that an action is written to, if not the one that it is read from."""
    own: dict[str, str] = Field(default={})
    """The node with the plant's own controller's output for each action. A probe needs it only
    where that controller does not go on from where the actuator stands, as a schedule does not."""
    ahead: dict[str, str] = Field(default={})
    """For each column in `data.known_ahead`, the array with its values from the next step on."""
    unit: Annotated[str, Field(min_length=1, max_length=100)] | None = None
    """This unit's name, where several connectors serve one pipeline. By default the pipeline's."""
    enable: str | None = None
    """The plant's own switch. `--write` writes only while it is true."""
    heartbeat: str | None = None
    """A number that `--write` keeps changing while the champion has control."""
    stale_after: Duration | None = None
    """A reading with an older timestamp is stale. By default five periods more than it stands still
    in the log."""
    steady: Names = Field(default=[])
    """Readings that may go unchanged for ever, besides `data.hold` and `exogenous` columns."""
    clock: str | None = None
    """A node with the plant's own time, which then sets the pace, as a fast simulator needs."""
    security: SecuritySettings | None = None


class RecordSettings(Settings):
    """How the service, `review` and `retrain` judge the champion by its rewards in service."""

    min_steps: Annotated[Count, Field(ge=20)] = 200
    """Fewer steps in control give no verdict."""
    window: PositiveCount = 10_000
    """The verdict rests on this many of the latest steps."""
    shortfall: NonNegative = 0.1
    """How far the real improvement may lie below validation's interval: 0.1 is ten points."""
    rollback: bool = False
    """Have `retrain` roll back a champion that is shown to be worse than the baseline."""

    @model_validator(mode="after")
    def _room(self) -> Self:
        if self.window < self.min_steps:
            raise ValueError("`window` must be at least `min_steps`")
        return self


class ServiceGuardSettings(Settings):
    """The ways in which the service protects the plant. Turn one off only where it misjudges."""

    sensors: bool = True
    """Do not act on a reading that is frozen, or that jumps as the plant cannot."""
    oscillation: bool = True
    """Hand a unit back when its loop oscillates."""
    record: bool = True
    """Hand every unit back when the champion's record is clearly worse than the baseline's."""


class ProbeSettings(Settings):
    """In place of what `rlpipe probe` would plan."""

    size: dict[str, Positive] = Field(default={})
    """The actions to test, each with the size of its steps in its own units."""
    duration: Duration | None = None
    """By default three days, or for a quick or a slow plant 16 to 64 times its response."""


class TrialSettings(Settings):
    """In place of what `rlpipe trial` would plan."""

    washout: Duration | None = None
    """How long the plant holds what a controller left in it. By default the time of its response.
    The length of a block follows from it."""


class MoneySettings(Settings):
    """With it, a probe's cost and a trial's saving are shown as money."""

    currency: Annotated[str, Field(min_length=1, max_length=20)]
    """Such as `EUR`."""
    per_reward: Positive = 1.0
    """What one unit of `data.reward` is worth."""


class ServiceSettings(Settings):
    """How `rlpipe host` and `rlpipe connect` put the champion into service."""

    log: Annotated[str, AfterValidator(_local)] | None = "service/{name}"
    """The folder in which every step is logged, with the pipeline's name. `null` logs nothing."""
    new_file_after: Duration = 3600
    """How long one log file is written. Ingest reads a file once it is finished."""
    period: Duration | None = None
    """The time between two steps. By default that of the log which the policy learned from."""
    poll: Duration = 1
    """How often the store is asked for a new champion."""
    max_units: PositiveCount = 10_000
    """How many units `host` keeps a history for."""
    forget_after: Duration | None = None
    """A unit starts afresh after so long a gap between two steps. By default 1.5 periods."""
    steady: Names = Field(default=[])
    """Readings that may go unchanged for ever, besides those that mostly do in the log."""
    guards: ServiceGuardSettings = defaults()
    opcua: OpcUaSettings | None = None
    record: RecordSettings = defaults()
    probe: ProbeSettings = defaults()
    trial: TrialSettings = defaults()
    money: MoneySettings | None = None
