"""Files with the same columns make one table, since an episode may go on in the next file."""

from collections import Counter
from pathlib import Path

import numpy as np

from rlpipe.data.dataset import blocks
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFile, FileInfo
from rlpipe.ingest.log import LogFile

REORDERED = ("observation", "next_observation", "action", "mask", "next_mask")


def _names(header: FileInfo, field: str) -> list[str]:
    """A name for each entry of the field, if it has a column for each."""
    names = [name.casefold() for name in header.roles.get(field, [])]
    return names if np.dtype(header.fields)[field].shape == (len(names),) else []


def signature(header: FileInfo) -> object:
    """Equal for files that differ at most in the order and case of their columns."""
    fields = [name for name, _, _ in header.fields]
    columns = [
        sorted(_names(header, field)) or [name.casefold() for name in header.roles[field]]
        for field in REORDERED
        if field in fields
    ]
    return repr((header.fields, header.dated, header.yearless, columns))


def merge(members: list[DecodedFile], path: Path) -> tuple[DecodedFile, list[LogFile]]:
    first = members[0]
    if len(members) == 1:
        return first, [LogFile(first.label, 0, first.header.lines)]
    fields = [field for field in REORDERED if field in (first.dtype.names or ())]
    with path.open("wb") as file:
        for decoded in members:
            records = decoded.records()
            orders = {
                field: [own.index(name) for name in wanted]
                for field in fields
                if (own := _names(decoded.header, field)) != (wanted := _names(first.header, field))
            }
            for block in blocks(len(records), records.itemsize):
                rows = np.array(records[block])
                for field, order in orders.items():
                    rows[field] = rows[field][:, order]
                file.write(rows.data)
    starts = np.cumsum([0] + [decoded.header.rows for decoded in members]).tolist()
    formats = " and ".join(dict.fromkeys(decoded.header.format for decoded in members))
    header = first.header.model_copy(update={"rows": starts[-1], "format": formats})
    header.dropped = dict(sum((Counter(each.header.dropped) for each in members), Counter()))
    header.tags = {name: tag for each in members for name, tag in each.header.tags.items()}
    header.tag_paths = {}
    for name, whole in (item for each in members for item in each.header.tag_paths.items()):
        if (other := header.tag_paths.setdefault(name, whole)) != whole:
            raise InputError(f"{name!r} may be {other!r} or {whole!r}. Name it by its whole path.")
    header.words = {tag: word for each in members[::-1] for tag, word in each.header.words.items()}
    header.applied = [text for each in members for text in each.header.applied]
    files = [
        LogFile(decoded.label, start, decoded.header.lines)
        for decoded, start in zip(members, starts, strict=False)
    ]
    return DecodedFile(first.label, header, path), files
