"""Columns that say whether a reading is good. One that they call bad is lost."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rlpipe.data.arrays import Flags
from rlpipe.errors import InputError
from rlpipe.formulas.columns import Path, label, matching, plain, unknown_column
from rlpipe.formulas.expression import quoted
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.batch import TableBatch
from rlpipe.ingest.tables.cells import distinct
from rlpipe.ingest.tables.columns import FirstCells
from rlpipe.ingest.tables.roles import stem_of
from rlpipe.ingest.tables.spelling import FLAGS
from rlpipe.text import some

VALID = re.compile(r"(^|_)(is_)?(valid|validity|good)(_|$)")
DOUBTFUL = re.compile(r"(^|_)(is_)?(questionable|invalid)(_|$)")
QUALITY = re.compile(
    rf"(^|_)((opc)?qualit[^_]*|qual|qc|data_?integrity)(_|$)|{VALID.pattern}|{DOUBTFUL.pattern}"
)
STATUS = re.compile(r"(^|_)(status|statuscode|flags?|q)(_|$)")
FILLERS = re.compile(r"(^|_)(opc|data|value|tag|reading|code|text|string|name|trend)(?=_|$)")
GOOD = re.compile(r"good.*|ok|\{ok\}.*|valid|")
BAD = re.compile(
    r"(bad|uncertain|invalid|questionable|stale|error_).*|\{.*(fault|down|stale|disabled|null).*"
)
VERDICT = re.compile(r"(good|bad|uncertain)\b.*", re.IGNORECASE)
REPEATED = re.compile(r"\.\d+$")
OPC_GOOD = range(192, 220)
"""OPC's classic codes. In OPC UA, the two highest of 32 bits mark what is not good."""
MOST_VALUES = 12


def is_quality(name: str) -> bool:
    return bool(QUALITY.search(plain(name)) or STATUS.search(plain(name)))


class QualityColumns:
    """Those that no setting uses. Each judges the column that it is named after, or all."""

    def __init__(
        self, sample: FirstCells, used: set[Path], measured: set[Path], writer: DecodedFileWriter
    ) -> None:
        self._writer = writer
        self.judges: dict[Path, set[Path]] = {}
        self._classic: set[Path] = set()
        self._unknown: dict[Path, Counter[str]] = defaultdict(Counter)
        self._good: dict[Path, dict[str, None]] = defaultdict(dict)
        owners = {FILLERS.sub("", stem_of(label(path))).removesuffix("_y"): path for path in sample}
        paths = list(sample)
        given = writer.settings.columns.quality
        for path in self._candidates(sample):
            rest = FILLERS.sub("", STATUS.sub("_", QUALITY.sub("_", plain(label(path))))).strip("_")
            judged = measured
            if is_quality(label(path)) and rest and (rest in owners or not given):
                judged = measured & {owners.get(rest, ())}
            twins = [
                p for p in paths if REPEATED.sub("", label(p)) == REPEATED.sub("", label(path))
            ]
            if len(twins) > 1:  # Each follows the column that it judges.
                before = [p for p in paths[: paths.index(path)] if not is_quality(label(p))]
                judged = measured & set(before[-1:])
            if judged and path not in used:
                self.judges[path] = judged

    def _candidates(self, sample: FirstCells) -> Iterator[Path]:
        if (given := self._writer.settings.columns.quality) is None:
            yield from (
                p for p in sample if is_quality(label(p)) or VERDICT.fullmatch(sample.first(p))
            )
        for pattern in given or []:
            if not (found := matching(pattern, list(sample))):
                raise InputError(f"data.columns.quality: {unknown_column(pattern, list(sample))}")
            yield from found

    def judge(self, batch: TableBatch) -> None:
        for path, judged in list(self.judges.items()):
            try:
                bad = self._bad_rows(path, batch)
            except pa.ArrowException:
                del self.judges[path]
                continue
            if bad.any():
                text = (
                    f"readings whose {label(path)!r} is not good are lost. "
                    "`data.columns.quality: []` keeps them."
                )
                self._writer.note("warning", "quality-column", text)
                batch.lose(judged, bad)

    def _bad_rows(self, path: Path, batch: TableBatch) -> Flags:
        texts, which = distinct(batch.array(path))
        texts, name = [text.strip() for text in texts], plain(label(path))
        codes = [_code(text) for text in texts[: 100 * MOST_VALUES]]
        if QUALITY.search(name) and any(code in OPC_GOOD for code in codes if code):
            self._classic.add(path)
        verdicts = [_is_good(name, text, path in self._classic) for text in texts]
        for text, verdict in zip(texts, verdicts, strict=True):
            if verdict is None and len(self._unknown[path]) <= MOST_VALUES:
                self._unknown[path][text] += int((which == texts.index(text)).sum())
            elif verdict:
                self._good[path][text] = None
        return np.array([verdict is False for verdict in verdicts])[which]

    def finish(self) -> None:
        """Codes of an unknown scheme must not be guessed at."""
        for path, counts in self._unknown.items():
            stated = QUALITY.search(plain(label(path))) or self._writer.settings.columns.quality
            good = list(self._good[path])
            if stated and counts and not any(good):
                good.append(counts.most_common(1)[0][0])
            others = [text for text in counts if text not in good]
            if not (any(good) and others) or len(counts) > MOST_VALUES:
                continue
            test = f"== {good[0]!r}" if len(good) == 1 else f"in {tuple(good)!r}"
            earlier = f"({self._writer.settings.keep}) and " if self._writer.settings.keep else ""
            setting = json.dumps(f"{earlier}{quoted(label(path))} {test}", ensure_ascii=False)
            text = (
                f"{label(path)!r} looks like the quality of the readings, and it is not known "
                f"what {some(others)} means. To use every row, set `data.columns.quality: []`. To "
                f"drop those, set\n  data.keep: {setting}"
            )
            self._writer.note("error" if stated else "warning", "quality-column", text)


def _code(text: str) -> int | None:
    if re.fullmatch(r"0x[0-9a-fA-F]{1,8}", text):
        return int(text, 16)
    return int(float(text)) if re.fullmatch(r"-?[0-9]{1,10}(\.0)?", text) else None


def _is_good(name: str, text: str, classic: bool) -> bool | None:
    word, code = text.casefold(), _code(text)
    flag = FLAGS.get(word, code)
    if flag in (0, 1) and (VALID.search(name) or DOUBTFUL.search(name)):
        return bool(flag) != bool(DOUBTFUL.search(name))
    if code is not None and (classic or abs(code) >= 1 << 30):
        return code in OPC_GOOD
    return True if GOOD.fullmatch(word) else False if BAD.fullmatch(word) else None
