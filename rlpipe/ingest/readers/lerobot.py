"""A LeRobot dataset, of version 2 or 3: Parquet files of frames under data/, described in meta/."""

import json
from pathlib import Path

from rlpipe.errors import as_damage
from rlpipe.formulas.columns import in_natural_order
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.text import some

INFO = "meta/info.json"


def members(folder: Path) -> list[Path]:
    files = folder.glob("data/**/*.parquet") if (folder / INFO).is_file() else []
    found = sorted(files, key=lambda file: in_natural_order(file.as_posix()))
    return [folder / INFO, *found] if found else []


def read(path: Path, writer: DecodedFileWriter) -> None:
    from rlpipe.ingest.readers.arrow import load

    with as_damage(ValueError, TypeError, AttributeError, what=INFO):
        info = json.loads((path / INFO).read_bytes())
        features = info.get("features", {}).items()
        cameras = [name for name, about in features if about.get("dtype") in ("image", "video")]
    writer.header.format = f"LeRobot {info.get('codebase_version', '')}".strip()
    if cameras:
        writer.note("warning", "images-left-out", f"the images of {some(cameras)} are not read.")
    load(members(path)[1:], writer, cameras)
    if (promised := info.get("total_frames", writer.header.rows)) != writer.header.rows:
        text = f"{INFO} counts {promised} frames, but there are {writer.header.rows:,}."
        writer.note("warning", "episodes-missing", text)
