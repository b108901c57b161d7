"""A look inside a file, for readers to recognise their format by."""

import zipfile
from functools import cached_property
from pathlib import Path

from rlpipe.data.errors import IncompleteLogError
from rlpipe.data.findings import some
from rlpipe.data.readers.hdf5 import is_hdf5, open_hdf5

FORMATS = "Minari, D4RL, d3rlpy, npz, RLlib, CSV, TSV, Parquet, Arrow and JSON lines"


class Probe:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.head = file.read(4096)
        if not self.head:
            raise IncompleteLogError("the file is empty.")

    @cached_property
    def hdf5(self) -> list[str]:
        """The names at the root, if it is an HDF5 file."""
        if not is_hdf5(self.path):
            return []
        with open_hdf5(self.path) as root:
            return list(root)

    @cached_property
    def zipped(self) -> list[str]:
        """The members' names, if it is a zip file."""
        if not self.head.startswith(b"PK\x03\x04"):
            return []
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.namelist()
        except zipfile.BadZipFile as error:
            raise IncompleteLogError(f"the zip file is cut short or damaged ({error}).") from None

    @property
    def npz(self) -> list[str]:
        """The arrays' names, if it is an npz file."""
        return [name.removesuffix(".npy") for name in self.zipped if name.endswith(".npy")]

    def what_else(self) -> str:
        """Why no reader takes the file."""
        if names := self.hdf5 or self.npz:
            return f"it has no arrays called observations and actions, only {some(names)}."
        pickled = self.head[0] == 0x80 and self.head[1:2] in b"\x02\x03\x04\x05"
        if pickled or any(name.endswith(".pkl") for name in self.zipped):
            return (
                "it is a pickle, which is never loaded because that can run code. Save its arrays "
                "with numpy.savez, or its table as Parquet."
            )
        if "xl/workbook.xml" in self.zipped or self.head.startswith(b"\xd0\xcf\x11\xe0"):
            return "it is a spreadsheet's workbook. Save the sheet as CSV."
        return f"it is in none of the formats that rlpipe reads: {FORMATS}."
