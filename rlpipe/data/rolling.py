"""Exports that lose their oldest rows: what is left keeps its episodes, and stays held out."""

from pathlib import Path

import numpy as np

from rlpipe.data.arrays import Array, Flags, Indices, hash_rows
from rlpipe.data.dataset import Dataset, blocks, index_table

FEWEST_ROWS = 3
"""Fewer rows may be the same by chance."""
ENOUGH_ROWS = 20
MOST_CANDIDATES = 200


def carry_over(folder: Path, earlier: Dataset, episode_length: int | None) -> None:
    """Where a stretch of the new dataset is in the earlier one, take over its cuts and keys."""
    new = Dataset(folder)
    if new.layout != earlier.layout or not len(earlier.table):
        return
    own = new.table[:, new.layout.last] > 0
    last, inherited = own.copy(), {}
    stops = np.flatnonzero(new.stretch_ends()) + 1
    starts = np.append(0, stops[:-1])
    hashes, known = _row_hashes(new), _row_hashes(earlier)
    for start, stop, places in zip(starts, stops, _places(hashes[starts], known), strict=True):
        rows = hashes[start:stop]
        shared, place = max(((_shared(rows, known[p:]), -p) for p in places), default=(0, 0))
        place = -place
        if not _is_same_record(rows, shared, earlier, place):
            continue
        episode = np.searchsorted(earlier.episodes["start"], place, "right") - 1
        inherited[start] = earlier.episodes["key"][episode]
        cuts = earlier.table[place : place + shared - 1, new.layout.last] > 0
        if episode_length and (cuts != own[start : start + shared - 1]).any():
            last[start:stop] = _cut_like(own[start:stop], cuts, episode_length)
    if not inherited:
        return
    table = np.memmap(folder / "table.f32", "<f4", "r+", shape=new.table.shape)
    table[last != own, new.layout.last] = last[last != own]
    table.flush()
    episodes, _ = index_table(table, new.layout)
    episodes["key"][np.searchsorted(episodes["start"], list(inherited))] = list(inherited.values())
    np.save(folder / "episodes.npy", episodes)


def _is_same_record(rows: Array, shared: int, earlier: Dataset, place: int) -> bool:
    if shared < min(FEWEST_ROWS, len(rows)):
        return False
    # An export's last rows are sometimes revised in the next.
    to_its_end = earlier.table[place + shared - 1, earlier.layout.last] > 0
    return bool(to_its_end or len(np.unique(rows[: min(shared, 1000)])) > ENOUGH_ROWS)


def _places(wanted: Array, known: Array) -> list[Indices]:
    """Where each of these rows is among the known ones."""
    rows = np.flatnonzero(np.isin(known, wanted))
    return [rows[known[rows] == row][:MOST_CANDIDATES] for row in wanted]


def _shared(rows: Array, known: Array) -> int:
    """For how long the two start alike."""
    size = min(len(rows), len(known))
    return int(np.append(rows[:size] != known[:size], True).argmax())


def _cut_like(own: Flags, cuts: Flags, length: int) -> Flags:
    """The earlier cuts as far as they go, and then one after every `length` rows."""
    ends = np.flatnonzero(own)
    last = np.zeros(len(own), bool)
    last[ends[np.diff(ends, prepend=-1) < length]] = True  # Not made by the length alone.
    last[: len(cuts)], last[-1] = cuts, True
    start = int(np.flatnonzero(cuts).max(initial=-1)) + 1
    last[start + length - 1 :: length] = True
    return last


def new_episodes(new: Dataset, earlier: Dataset) -> Flags:
    """Those that the earlier dataset holds neither whole nor with more rows before them."""
    rows, known, starts = _row_hashes(new), _row_hashes(earlier), new.episodes["start"]
    episodes = np.add.reduceat(known, earlier.episodes["start"])
    whole = np.isin(np.add.reduceat(rows, starts), episodes)
    keys, counts = np.unique(earlier.episodes["key"], return_counts=True)
    carried = np.isin(new.episodes["key"], keys[counts == 1])
    return np.asarray(~(whole | (carried & np.logical_and.reduceat(np.isin(rows, known), starts))))


def new_transitions(new: Dataset, earlier: Dataset | None) -> int:
    """How many rows the earlier dataset lacks. Episodes that are alike count once."""
    rows, known = _row_hashes(new), _row_hashes(earlier) if earlier else np.zeros(0, np.uint64)
    if not len(rows):
        return 0
    # Over a step or two, a deterministic system repeats itself.
    starts, lengths = new.episodes["start"], new.episodes["length"]
    counted = lengths <= 2
    counted[np.unique(np.add.reduceat(rows, starts), return_index=True)[1]] = True
    values, counts = np.unique(rows[np.repeat(counted, lengths)], return_counts=True)
    known.sort()
    before = np.searchsorted(known, values, "right") - np.searchsorted(known, values)
    return int(np.maximum(counts - before, 0).sum())


def _row_hashes(dataset: Dataset) -> Array:
    """Where an episode is cut does not count, nor coming values, which change as a log grows."""
    table, width, spec = dataset.table, dataset.layout.last, dataset.spaces.observation
    derived = [side + entry for side in (0, spec.columns) for entry in spec.derived_entries]
    pieces = [
        hash_rows(np.delete(table[block, :width], derived, 1) if derived else table[block, :width])
        for block in blocks(len(table), 16 * width)
    ]
    return np.concatenate([np.zeros(0, np.uint64), *pieces])
