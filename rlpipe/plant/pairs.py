from rlpipe.config.control import EpisodicPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.formulas.columns import entries_named as entries_named
from rlpipe.plant.roles import find_roles
from rlpipe.policy.history import Pair


def pairs_of(settings: EpisodicPipeline, dataset: Dataset) -> tuple[Pair, ...]:
    return find_roles(settings.data, dataset).pairs
