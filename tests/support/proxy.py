"""A faulty network between a client and one of the tests' own servers, on loopback."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Cut(Exception):
    """Ends the connection, after sending `last` to the client."""

    def __init__(self, last=b""):
        self.last = last


@contextmanager
def proxy(url, on_request=None, on_answer=None):
    """The URL through a relay. The hooks see each chunk on its way, and may wait or raise `Cut`."""
    target = urlsplit(url)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((target.hostname, target.port)) as server:
                back = threading.Thread(target=self.pump, args=(server, self.request, on_answer))
                back.start()
                self.pump(self.request, server, on_request)
                back.join()

        def pump(self, source, sink, hook):
            with suppress(OSError):
                try:
                    while chunk := source.recv(2**16):
                        if hook:
                            hook(chunk)
                        sink.sendall(chunk)
                except Cut as cut:
                    self.request.sendall(cut.last)
            for end in (source, sink):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield target._replace(netloc=f"127.0.0.1:{server.server_address[1]}").geturl()
        finally:
            server.shutdown()
