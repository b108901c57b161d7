"""From tables with a row for each agent at each step to the team's dataset.

Each agent's rows are first read and checked as a log of their own, and then joined.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.arrays import Array, Indices
from rlpipe.data.dataset import Layout, write_dataset
from rlpipe.envs.make import EnvFacts, describe_env
from rlpipe.errors import InputError
from rlpipe.ingest.checks.alignment import align_observations
from rlpipe.ingest.checks.profile import Profile, report_constants
from rlpipe.ingest.checks.selection import Selection
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.convert import choose_rows, require_some, source_of
from rlpipe.ingest.decode import read_logs
from rlpipe.ingest.findings import Findings, LogSummary, SourceSummary, log_warnings
from rlpipe.ingest.log import Log
from rlpipe.ingest.packing import pack
from rlpipe.ingest.readers.rlpipe_dataset import opened
from rlpipe.ingest.sources import Logs, Source
from rlpipe.ingest.tables.cells import identifiers
from rlpipe.progress import Progress
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.team.joining import Joined, Rows, join
from rlpipe.team.roster import Roster
from rlpipe.text import count, some


def read(
    logs: Logs, data: DataSettings, env: EnvSettings, out: Path | None, progress: Progress
) -> LogSummary:
    facts, findings = describe_env(env), Findings()
    files = [source for source in logs.files if not source.path.is_dir()]
    folders = [source for source in logs.files if source.path.is_dir()]
    with tempfile.TemporaryDirectory(prefix="rlpipe-", dir=out) as scratch:
        tables: list[Log] = []
        if files:
            tables = read_logs(files, data, Path(scratch), findings, logs.contents, progress)
        pieces = _join_tables(tables, facts, env.label) if tables else []
        sources = list(map(source_of, tables))
    stored = [_stored(source, facts.spaces) for source in folders + logs.experience]
    sources += [
        SourceSummary(file=s.label, format="rlpipe dataset", rows=len(p.table))
        for s, p in zip(folders + logs.experience, stored, strict=True)
    ]
    logged = Joined.of(pieces + stored[: len(folders)])
    whole = Joined.of([logged.latest(data.window.episodes), *stored[len(folders) :]])
    require_some(len(whole.table), findings)
    if out:
        findings.refuse_errors()
        write_dataset(out, facts.spaces, whole.table)
        log_warnings(findings.as_list())
    return findings.summary(
        whole.returns,
        whole.lengths,
        sources,
        transitions=len(whole.table),
        observation_size=facts.spaces.observation.size,
        action=str(facts.spaces.action),
        terminals=int(whole.table[:, Layout.of(facts.spaces).terminated].sum()),
    )


def _stored(source: Source, spaces: Spaces) -> Joined:
    """A fine-tuning's frames, or an earlier dataset."""
    if not any(file.name == "dataset.json" for file in source.stamps):
        raise InputError(f"{source.label}: a team's log should be a table with an agent column.")
    dataset, sides = opened(source.path), (source.label, "the environment")
    own = dataset.spaces
    if why := own.mismatch(spaces, *sides) or own.bounds_mismatch(spaces, *sides):
        raise InputError(f"The log does not fit the team: {why}.")
    return Joined(np.array(dataset.table), dataset.episodes["return"], dataset.episodes["length"])


def _join_tables(tables: list[Log], facts: EnvFacts, label: str) -> list[Joined]:
    roster, data, findings = Roster.of(facts.spaces), tables[0].data, tables[0].findings
    for log in tables:
        _require_columns(log, roster)
    places = [_places(log, roster, label) for log in tables]
    if unseen := [a for n, a in enumerate(roster.agents) if not any(n in p for p in places)]:
        findings.add("error", "missing-agent", f"No row is of {some(unseen)}, of {label}.")
    member = Spaces(
        observation=ObservationSpec.vector(roster.width),
        action=Action.choice(roster.choices),
    )
    seen = EnvFacts(member, facts.max_episode_steps)
    observation = align_observations(tables, seen, f"the widest agent of {label}")
    unbounded = np.full((2, roster.width), np.inf) * [[-1], [1]]
    task = Task(observation, member.action, seen, label, True, True, unbounded)
    # The window counts the team's episodes, which are known only after the join.
    every_episode = data.changed(window=data.window.changed(episodes=None))
    profiles, pieces = [Profile(log, task) for log in tables], []
    chosen = choose_rows(tables, every_episode, task)
    for selection, profile, agents in zip(chosen, profiles, places, strict=True):
        layout = Layout.of(member, masked=True)
        packed = [np.empty((0, layout.width), np.float32)]
        packed += pack(selection, layout, task, profile)
        profile.report()
        rows = _rows(selection, agents, np.concatenate(packed), layout)
        _check_choices(selection, rows, roster)
        pieces.append(join(rows, roster, Layout.of(facts.spaces), findings))
    report_constants(profiles, findings)
    return pieces


def _require_columns(log: Log, roster: Roster) -> None:
    if missing := [role for role in ("agent", "episode", "step") if role not in log]:
        raise InputError(
            f"{log.place()}: a team's log should be a table with columns for the episode, the step "
            f"and the agent. None is found for the {missing[0]}: name it in "
            f"data.columns.{missing[0]}."
        )
    widths = {"action": 1, "mask": roster.choices, "next_mask": roster.choices}
    for role, width in widths.items():
        if role in log and log.width(role) != width:
            raise InputError(
                f"{log.place()}: the {role.replace('_', ' ')} has {log.width(role)} values, where "
                f"{width} are expected. data.columns chooses the columns."
            )


def _places(log: Log, roster: Roster, label: str) -> Indices:
    """Each row's agent, by its place in the roster."""
    matches = log.column("agent")[:, None] == identifiers(pa.array(roster.agents))
    if (unknown := ~matches.any(1)).any():
        raise InputError(
            f"{log.place(int(unknown.argmax()), 'agent')}: the agent is none of those of {label}, "
            f"{some(roster.agents)}, as in {count(int(unknown.sum()), 'row')} in all."
        )
    return np.asarray(matches.argmax(1))


def _rows(selection: Selection, agents: Indices, packed: Array, layout: Layout) -> Rows:
    log = selection.log
    steps = log.column("step")
    # The reader added the agent to the episode's id, to keep each agent's rows apart.
    keys = [log.column("episode") - log.column("agent")]
    if _repeat(*keys, agents, steps):
        keys.append(log.file_numbers())
        if _repeat(*keys, agents, steps):
            raise InputError(
                f"{log.place()}: an agent has several rows for one step of one episode. "
                "data.columns.episode should name the columns that tell the episodes apart."
            )
    _, firsts, which = np.unique(np.stack(keys), axis=1, return_index=True, return_inverse=True)
    rewards = log.column("reward") if "reward" in log else np.zeros(len(log))
    return Rows(
        episode=np.argsort(np.argsort(firsts))[which.ravel()],
        step=steps,
        agent=agents,
        acting=~log.flag("idle"),
        used=selection.used,
        reward=np.where(np.isfinite(rewards), rewards, 0),
        packed=packed,
        layout=layout,
    )


def _repeat(*columns: Array) -> bool:
    order = np.lexsort(columns)
    return bool(np.all([np.diff(column[order]) == 0 for column in columns], axis=0).any())


def _check_choices(selection: Selection, rows: Rows, roster: Roster) -> None:
    agents = rows.agent[rows.used]
    beyond = rows.packed[:, rows.layout.action.start] >= np.array(roster.counts)[agents]
    if beyond.any():
        agent = agents[beyond.argmax()]
        text = f"{roster.agents[agent]} has only the choices 0 to {roster.counts[agent] - 1}."
        row = int(np.flatnonzero(rows.used)[beyond.argmax()])
        selection.log.note("error", "bad-rows", text, row, "action")
