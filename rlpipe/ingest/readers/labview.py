"""LabVIEW's measurement files: a table, with a header of its own before each segment."""

import re
from pathlib import Path

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers import delimited
from rlpipe.ingest.text_files import sample_of

ABOUT_A_SEGMENT = re.compile(r"^(?!X_Value)[A-Za-z*][^\r\n]*", re.MULTILINE)
"""A row starts with its time, or with an empty cell where the file has no X column."""


def read(path: Path, writer: DecodedFileWriter) -> None:
    if re.search(r"^X_Columns\WNo", sample_of(path, writer.settings.encoding), re.MULTILINE):
        columns = writer.settings.columns
        writer.settings = writer.settings.changed(columns=columns.changed(time=columns.time or []))
    delimited.read(path, writer, lambda text: ABOUT_A_SEGMENT.sub("", text))
    writer.header.format = "LabVIEW"
