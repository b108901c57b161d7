"""Telling a file's format from what is inside it."""

import itertools
import re
import zipfile
from pathlib import Path

from rlpipe.data.service_log import ABOUT
from rlpipe.errors import NotALogError, as_damage
from rlpipe.ingest.readers.hdf5 import Group, is_hdf5, open_hdf5
from rlpipe.ingest.text_files import sample_of
from rlpipe.text import some

FORMATS = "HDF5, npz, MATLAB, CSV, TSV, LabVIEW, Excel, Parquet, Arrow and JSON"
MINARI_EPISODE = re.compile(r"episode_([0-9]+)")
MINARI_KEYS = ("observation_space", "action_space", "env_spec", "ref_min_score", "ref_max_score")
ASIDE = re.compile(r"[\s\x1a\ufeff]*($|//|#|```)")
"""A line of JSON that is blank, a comment, or the fence that came along with a copy."""
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_IN_A_WORKBOOK = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_RLLIB_BATCH = r'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"eps_id"\s*:\s*\['


def format_of(path: Path, encoding: str | None) -> str:
    """The name of its reader."""
    with path.open("rb") as file:
        head = file.read(128)
    if not head:
        raise NotALogError("the file is empty.")
    # MATLAB's version 4 has no signature, but starts with a small type code and two sizes.
    version_4 = path.suffix.lower() == ".mat" and b"\0" in head[:4]
    if version_4 or (head.startswith(b"MATLAB ") and head[126:] in (b"IM", b"MI")):
        return "matlab"
    if is_hdf5(path):
        with open_hdf5(path) as root:
            return _of_hdf5(root)
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    zipped = []
    if head.startswith(b"PK\x03\x04"):
        with as_damage(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            zipped = archive.namelist()
    if any(name.endswith(".npy") for name in zipped):
        return "npz"
    if head.startswith(_OLD_EXCEL) or not _IN_A_WORKBOOK.isdisjoint(zipped):
        return "workbook"
    if head.startswith(_PICKLES) or any(name.endswith(".pkl") for name in zipped):
        raise NotALogError(
            "it is a pickle, which is never loaded because that can run code. Save its arrays "
            "with numpy.savez, or its table as Parquet."
        )
    if (text := sample_of(path, encoding)).strip():
        return _of_text(text)
    if zipped:
        raise NotALogError(f"it is a zip file of {some(zipped)}. Unpack it, and name the folder.")
    raise NotALogError(f"it is in none of the formats that rlpipe reads: {FORMATS}.")


def _of_hdf5(root: Group) -> str:
    if not len(root):
        raise NotALogError("the HDF5 file holds nothing.")
    # Without Minari's metadata, it is read as any other with a group for each episode.
    if any(map(MINARI_EPISODE.fullmatch, root)) and any(n in root.attributes for n in MINARI_KEYS):
        return "minari"
    of_d3rlpy = {"discrete_action", "episode_terminals", "num_episodes"} & set(root)
    return "d3rlpy" if of_d3rlpy else "hdf5_arrays"


def _of_text(text: str) -> str:
    if text.startswith(",".join(ABOUT[:2])):
        return "service"
    if text.startswith("LabVIEW Measurement"):
        return "labview"
    if "{" in text and re.match(r'(\[\s*){0,2}\{\s*"', start_of_json(text)):
        return "rllib" if re.search(_RLLIB_BATCH, text) else "json_lines"
    return "delimited"  # Any text may be a table.


def start_of_json(text: str) -> str:
    """The text below any comments."""
    return "".join(itertools.dropwhile(ASIDE.match, text.splitlines(keepends=True))).lstrip()
