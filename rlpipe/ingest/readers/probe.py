"""A look inside a file, for readers to recognise their format by."""

import zipfile
from functools import cached_property
from pathlib import Path

from rlpipe.errors import NotALogError, as_damage
from rlpipe.ingest.readers.hdf5 import is_hdf5, open_hdf5
from rlpipe.ingest.text_files import sample_of
from rlpipe.text import some

FORMATS = "HDF5, npz, MATLAB, CSV, TSV, LabVIEW, Excel, Parquet, Arrow and JSON"


class Probe:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._encoding = path, encoding
        with path.open("rb") as file:
            self.head = file.read(4096)
        if not self.head:
            raise NotALogError("the file is empty.")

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
        with as_damage(zipfile.BadZipFile), zipfile.ZipFile(self.path) as archive:
            return archive.namelist()

    @property
    def npz(self) -> list[str]:
        """The arrays' names, if it is an npz file."""
        return [name.removesuffix(".npy") for name in self.zipped if name.endswith(".npy")]

    @cached_property
    def text(self) -> str:
        """The start of the text, if it is text once it is unpacked."""
        return (
            "" if self._pickled or self.hdf5 or self.npz else sample_of(self.path, self._encoding)
        )

    @property
    def _pickled(self) -> bool:
        protocols = tuple(bytes([0x80, number]) for number in range(2, 6))
        return self.head.startswith(protocols) or any(n.endswith(".pkl") for n in self.zipped)

    def what_else(self) -> str:
        """Why no reader takes the file."""
        if self._pickled:
            return (
                "it is a pickle, which is never loaded because that can run code. Save its arrays "
                "with numpy.savez, or its table as Parquet."
            )
        if self.zipped:
            return f"it is a zip file of {some(self.zipped)}. Unpack it, and name the folder."
        return f"it is in none of the formats that rlpipe reads: {FORMATS}."
