"""A connector in this process, and certificates for it."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from asyncua.crypto import cert_gen
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from rlpipe import InputError
from rlpipe.serving.opcua.connector import Connector
from rlpipe.serving.step_log import StepLog


@contextmanager
def connecting(site, write):
    """It yields its follower, whose `refresh` stands for a poll, and whose `task` is its own."""
    follower, loop = site.follower(), asyncio.new_event_loop()
    follower.refresh()

    def run():
        with suppress(asyncio.CancelledError, InputError):
            loop.run_until_complete(follower.task)

    with StepLog(site.settings) as log:
        follower.task = loop.create_task(Connector(site.settings, follower, log, write).run())
        (thread := threading.Thread(target=run)).start()
        try:
            yield follower
        finally:
            loop.call_soon_threadsafe(follower.task.cancel)
            thread.join()
            loop.close()


def refusal(site, opcua):
    site.change(service={"opcua": opcua})
    connector = Connector(site.settings, site.follower(), StepLog(site.settings), False)
    with pytest.raises(InputError) as caught:
        asyncio.run(asyncio.wait_for(connector.run(), 60))
    return str(caught.value)


def certificate(folder, name):
    """A self-signed one, as `service.opcua.security` names it. `expired` is so."""
    file, key_file = folder / f"{name}.der", folder / f"{name}.pem"
    if not file.exists():
        key = cert_gen.generate_private_key()
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        names = [x509.UniformResourceIdentifier(f"urn:{name}"), x509.DNSName("localhost")]
        made = cert_gen.generate_self_signed_app_certificate(key, name, {}, names, uses)
        if name == "expired":
            start = datetime(2020, 1, 1, tzinfo=UTC)
            parts = made.issuer, made.subject, key.public_key(), 1, start, start + timedelta(1)
            made = x509.CertificateBuilder(*parts, list(made.extensions)).sign(key, hashes.SHA256())
        file.write_bytes(made.public_bytes(serialization.Encoding.DER))
        key_file.write_bytes(cert_gen.dump_private_key_as_pem(key))
    return {"certificate": str(file), "private_key": str(key_file)}
