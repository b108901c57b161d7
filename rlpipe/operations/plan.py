"""What a run would do, found without doing or writing anything."""

from pydantic import BaseModel

from rlpipe.pipeline import STAGES, found, stages_of
from rlpipe.stages import ingest, validate
from rlpipe.stages.base import Run


class Planned(BaseModel):
    reused: bool
    simulator_steps: int | None = 0
    """At most. None where the environment sets no limit on an episode's length."""


def plan(run: Run, force: bool = False) -> dict[str, Planned | None]:
    """A stage that the pipeline does not have is None."""
    validate.warn_of_idle_settings(run.settings)
    limit, dataset = run.kind.episode_limit(), None if force else run.store.find(ingest.recipe(run))
    chain = dataset and found(run, dataset)
    stages: dict[str, Planned | None] = {"ingest": Planned(reused=dataset is not None)}
    stages |= dict.fromkeys(stage.name for stage in STAGES)
    for stage in stages_of(run):
        if getattr(chain, stage.name, None):
            stages[stage.name] = Planned(reused=True)
        else:
            is_unbounded = limit is None and stage.cost(run, 1) != stage.cost(run, 0)
            steps = None if is_unbounded else stage.cost(run, limit or 0)
            stages[stage.name] = Planned(reused=False, simulator_steps=steps)
    return stages | {"promote": Planned(reused=False)}
