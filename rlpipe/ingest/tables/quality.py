"""Noticing columns that say whether a reading is good, where no setting uses them."""

import json
import re
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.formulas.columns import Path, label, plain
from rlpipe.formulas.expression import quoted
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.batch import Batch
from rlpipe.ingest.tables.columns import Sample
from rlpipe.text import count, some

QUALITY = re.compile(r"(^|_)(qualit\w*|qual|qc|(is_)?valid|validity|questionable)(_|$)")
STATUS = re.compile(r"(^|_)(status|flags?|q)(_|$)")
GOOD = re.compile(r"good.*|ok|valid|192(\.0)?", re.IGNORECASE)
VERDICT = re.compile(r"(good|bad|uncertain)\b.*", re.IGNORECASE)
MOST_VALUES = 12


class QualityColumns:
    def __init__(self, sample: Sample, used: set[Path]) -> None:
        unused = {path: plain(label(path)) for path in sample if path not in used}
        stems = set(unused.values())
        self._counts: dict[Path, Counter[str]] = {
            path: Counter()
            for path, name in unused.items()
            if QUALITY.search(name) or STATUS.search(name) or VERDICT.fullmatch(sample.first(path))
            if name.rpartition("_")[0] not in stems  # The quality of a column that is not used.
        }
        self.paths = list(self._counts)

    def add(self, batch: Batch) -> None:
        for path, counts in list(self._counts.items()):
            try:
                found = pc.value_counts(pc.fill_null(batch.array(path).cast(pa.string()), ""))
            except pa.ArrowException:
                del self._counts[path]
                continue
            for each in found[: MOST_VALUES + 1].to_pylist():
                counts[each["values"].strip()] += each["counts"]
            if len(counts) > MOST_VALUES:
                del self._counts[path]

    def report(self, writer: DecodedFileWriter) -> None:
        conditions, seen = [], []
        for path, counts in self._counts.items():
            good = [value for value in counts if GOOD.fullmatch(value)]
            if not good and QUALITY.search(plain(label(path))):
                good = [value for value, _ in counts.most_common(1)]
            if good and (others := [value for value in counts if value and value not in good]):
                rows = count(sum(counts[value] for value in others), "row")
                seen.append(f"{label(path)!r} is {some(others)} in {rows}")
                allowed = tuple(dict.fromkeys(good + [""] * ("" in counts)))
                test = f"== {allowed[0]!r}" if len(allowed) == 1 else f"in {allowed!r}"
                conditions.append(f"{quoted(label(path))} {test}")
        if conditions:
            earlier = [f"({writer.settings.keep})"] if writer.settings.keep else []
            setting = " and ".join(earlier + conditions)
            setting = (
                json.dumps(setting, ensure_ascii=False)
                if re.search("^`|: | #", setting)
                else setting
            )
            text = (
                f"{', and '.join(seen[:3])}. That looks like the quality of the readings, but "
                f"they are all used. To drop such rows, set\n  data.keep: {setting}"
            )
            writer.note("warning", "quality-column", text)
