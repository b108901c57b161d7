"""What a run would do, found without doing or writing anything."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import BaseModel

from rlpipe.operations.single import trained_so_far
from rlpipe.pipeline import Trained, route_of
from rlpipe.stages import finetune, ingest, pretrain, validate
from rlpipe.stages.base import Run


class Planned(BaseModel):
    reused: bool
    simulator_steps: int | None = 0
    """At most. None where the environment sets no limit on an episode's length."""


Stage = Literal["ingest", "pretrain", "finetune", "validate", "promote"]


def plan(run: Run) -> dict[Stage, Planned | None]:
    """A stage that the pipeline does not have is None."""
    route, limit = route_of(run), run.kind.episode_limit()
    dataset = run.store.find(ingest.recipe(run))
    trained = trained_so_far(run, dataset, route) if dataset else Trained(route, None, None)
    offline, online = trained.pretrain is not None, trained.finetune is not None
    is_trained = (offline, online) == (route.pretrains, route.finetunes)
    scored = bool(dataset and is_trained and validate.find(run, dataset, trained.candidates))
    starts = route.pretrains or (route.start is not None and not route.start_is_champion)
    episodes = validate.simulator_episodes(run, starts + route.finetunes)

    def planned(reused: bool, steps_at: Callable[[int], int]) -> Planned:
        if reused:
            return Planned(reused=True)
        is_unbounded = limit is None and steps_at(1) != steps_at(0)
        return Planned(reused=False, simulator_steps=None if is_unbounded else steps_at(limit or 0))

    stages: dict[Stage, Planned | None] = {
        "ingest": Planned(reused=dataset is not None),
        "pretrain": None,
        "finetune": None,
        "validate": planned(scored, lambda length: episodes * length),
        "promote": Planned(reused=False),
    }
    if route.pretrains:
        stages["pretrain"] = planned(offline, partial(pretrain.simulator_steps, run))
    if route.finetunes:
        stages["finetune"] = planned(online, partial(finetune.simulator_steps, run))
    return stages
