"""From the pipeline file's names of nodes to a server's."""

from contextlib import suppress
from pathlib import Path

from asyncua import ua

from rlpipe.config.service import OpcUaSettings
from rlpipe.errors import InputError
from rlpipe.store import disk
from rlpipe.store.documents import Document, decode, digest_of, encode

_FIXED_INDICES = 2  # The standard's own namespace, and the server's.


class _Namespaces(Document):
    uris: dict[str, str] = {}
    """By the node as the pipeline file has it."""


class Nodes:
    """A server may number its namespaces anew whenever it starts, so nodes are held by URI.

    `ns=2` stands for the namespace that had this index when the node was first found. That is kept
    in `folder`, since a power cut restarts the connector along with the server.
    """

    def __init__(self, settings: OpcUaSettings, folder: Path) -> None:
        clock = settings.clock or f"i={ua.ObjectIds.Server_ServerStatus_CurrentTime}"
        named = {f"nodes.{tag}": node for tag, node in settings.nodes.items()}
        named |= {f"write.{tag}": node for tag, node in settings.write.items()}
        named |= {f"own.{tag}": node for tag, node in settings.own.items()}
        named |= {f"ahead.{tag}": node for tag, node in settings.ahead.items()}
        others = {"clock": clock, "enable": settings.enable, "heartbeat": settings.heartbeat}
        self._named = named | {setting: node for setting, node in others.items() if node}
        self._file = folder / f".namespaces-{digest_of(settings.url)[:12]}.json"
        self._kept = _Namespaces()
        with suppress(FileNotFoundError, NotADirectoryError):
            self._kept = decode(_Namespaces, self._file.read_bytes(), str(self._file))

    def among(self, namespaces: list[str]) -> dict[str, ua.NodeId]:
        """By their settings, such as `nodes.temp`."""
        found = {}
        for setting, text in self._named.items():
            try:
                node = ua.NodeId.from_string(text)
            except ua.UaError:
                raise InputError(
                    f"service.opcua.{setting}: {text!r} is no node, such as ns=2;s=TT101."
                ) from None
            if uri := getattr(node, "NamespaceUri", None) or self._kept.uris.get(text):
                if uri not in namespaces:
                    raise InputError(
                        f"service.opcua.{setting}: the server has no namespace {uri!r}, in which "
                        f"{text} was. Name one of {namespaces}, as in nsu=URI;s=TT101."
                    )
                node = ua.NodeId(node.Identifier, ua.Int16(namespaces.index(uri)))
            found[setting] = node
        return found

    def keep(self, found: dict[str, ua.NodeId], namespaces: list[str]) -> None:
        """Once the server has shown that it has them all."""
        uris = {
            text: namespaces[index]
            for setting, text in self._named.items()
            if "nsu=" not in text and (index := found[setting].NamespaceIndex) >= _FIXED_INDICES
        }
        if not uris.items() <= self._kept.uris.items():
            self._kept.uris |= uris
            try:
                disk.write_whole(self._file, encode(self._kept))
            except OSError as error:
                raise InputError(
                    f"The nodes' namespaces cannot be noted in {self._file} ({error.strerror}). "
                    f"Name them by URI, as in nsu={next(iter(uris.values()))};s=TT101."
                ) from None
