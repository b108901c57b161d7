"""D4RL's HDF5 layout, and any other with one flat array for each field."""

from pathlib import Path

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.arrays import has_steps, read_arrays
from rlpipe.ingest.readers.hdf5 import open_hdf5
from rlpipe.ingest.readers.probe import Probe


def recognises(probe: Probe) -> bool:
    return has_steps(probe.hdf5)


def read(path: Path, writer: DecodedFileWriter) -> None:
    writer.header.format = "D4RL HDF5"
    with open_hdf5(path) as root:
        read_arrays(root, writer)
