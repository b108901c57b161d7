"""Free runs on records of real plants, through `rlpipe predict`, beside a linear ARX model's.

python benchmarks/plant_records.py FOLDER [--seeds 41 42] [--names emps silverbox]

The folder has one for each record, with train.csv and test.csv, whose columns are inputs u0, u1...
and outputs y0, y1... docs/model.md says where the records come from.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


def rmse(predicted: np.ndarray, logged: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt(np.mean((predicted - logged) ** 2)), nan=np.inf))


def arx(train: pd.DataFrame, test: pd.DataFrame, known: int, order: int) -> float:
    """Its error beyond the `known` rows. Before the first, the plant rests."""
    outputs, rows = train.columns.str.startswith("y"), train.to_numpy()
    past = sliding_window_view(rows[:-1], order, 0).reshape(len(rows) - order, -1)
    weights = np.linalg.lstsq(np.c_[past, np.ones(len(past))], rows[order:, outputs])[0]
    run = np.pad(test.to_numpy(), ((order, 0), (0, 0)), "edge")
    with np.errstate(all="ignore"):
        for row in range(order + known, len(run)):
            run[row, outputs] = np.append(run[row - order : row].T, 1) @ weights
    return rmse(run[order + known :, outputs], test.to_numpy()[known:, outputs])


def best_order(train: pd.DataFrame) -> int:
    """Fitted to two thirds of the rows, it runs best through the rest."""
    cut = 2 * len(train) // 3
    orders = [order for order in ORDERS if order <= cut // 10]
    return min(orders, key=lambda order: arx(train[:cut], train[cut - order :], order, order))


def predicted(record: Path, test: pd.DataFrame, known: int, seed: int) -> pd.DataFrame:
    outputs = list(test.filter(like="y"))
    columns = {"observation": outputs, "action": list(test.filter(like="u"))}
    data = {"path": str(record.absolute() / "train.csv"), "columns": columns}
    with tempfile.TemporaryDirectory() as name:
        pipeline, plan, out = (Path(name) / each for each in ("plant.yaml", "plan.csv", "out.csv"))
        pipeline.write_text(json.dumps({"name": "plant", "seed": seed, "data": data}))
        test.assign(**test[outputs][:known]).to_csv(plan, index=False)
        command = [sys.executable, "-m", "rlpipe", "predict", pipeline, plan, "--out", out]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return pd.read_csv(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[41, 42])
    parser.add_argument("--names", nargs="+")
    arguments = parser.parse_args()
    names = arguments.names or sorted(f.parent.name for f in arguments.folder.glob("*/train.csv"))
    for seed in arguments.seeds:
        ratios = []
        for name in names:
            record, known = arguments.folder / name, 5 if name == "cascaded_tanks" else 50
            train, test = (pd.read_csv(record / f"{part}.csv") for part in ("train", "test"))
            logged, out = (
                test.filter(like="y")[known:],
                predicted(record, test, known, seed)[known:],
            )
            mean, low, high = (
                out[logged.columns + end].to_numpy() for end in ("", ".low", ".high")
            )
            ours, linear = rmse(mean, logged.to_numpy()), arx(train, test, known, best_order(train))
            ratios.append(ours / linear)
            inside = ((low <= logged) & (logged <= high)).mean(axis=None)
            print(
                f"{name}, seed {seed}: {ours:.3g} against ARX's {linear:.3g} ({ratios[-1]:.2f}), "
                f"and {inside:.0%} inside the band",
                flush=True,
            )
        print(f"seed {seed}: geometric mean {np.exp(np.log(ratios).mean()):.3f}", flush=True)


if __name__ == "__main__":
    main()
