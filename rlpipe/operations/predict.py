"""Answering "what if" from the fitted model."""

from pathlib import Path

from pydantic import BaseModel

from rlpipe.data.dataset import Dataset
from rlpipe.data.writers import check_destination, whole_or_absent, write_tables
from rlpipe.operations.single import fit_alone
from rlpipe.stages.base import Run
from rlpipe.stages.fit import settings_of
from rlpipe.text import inert


class Prediction(BaseModel):
    path: str
    rows: int
    """That were predicted."""
    readings: list[str]


def predict(run: Run, plan: Path, out: Path) -> Prediction:
    """The model is fitted first, unless the store has it."""
    check_destination(out, (".csv", ".parquet", ".jsonl"))
    data = settings_of(run).data
    assert data is not None
    dataset, simulator = fit_alone(run)

    import pyarrow as pa

    from rlpipe.plant.plan import read_plan
    from rlpipe.plant.prediction import filled_in
    from rlpipe.plant.stored import Fitted
    from rlpipe.training.compute.plan import threads

    with threads(1):
        fitted = Fitted.load(simulator.artifact.path, Dataset(dataset.path))
        read = read_plan(plan, data, fitted.model.log, fitted.description.period)
        table = filled_in(read, fitted)
    if out.suffix.lower() == ".csv":
        table = table.rename(columns=inert)
    with whole_or_absent(out) as aside:
        write_tables(iter([pa.Table.from_pandas(table, preserve_index=False)]), aside)
    rows = sum(end - start - 1 for _, start, end in read.stretches)
    return Prediction(path=str(out.absolute()), rows=rows, readings=list(simulator.errors))
