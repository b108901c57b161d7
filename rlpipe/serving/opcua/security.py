"""Certificates and the login, and why a server refuses them."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asyncua import Client, ua
from asyncua.crypto import security_policies, uacrypto
from cryptography import x509

from rlpipe.config.service import OpcUaSettings, SecuritySettings
from rlpipe.errors import InputError

USER, PASSWORD = "RLPIPE_OPCUA_USER", "RLPIPE_OPCUA_PASSWORD"
KEY_PASSWORD = "RLPIPE_OPCUA_KEY_PASSWORD"
ANSWER_SECONDS = 4
_SESSION_MILLISECONDS = 30_000  # A PLC has few sessions, and a killed client's stays this long.
_SETTING = "service.opcua.security"


class _Client(Client):
    def server_policy(self, token_type: ua.UserTokenType) -> ua.UserTokenPolicy:
        """Asked just before the login is sent. On a signed channel, the server says how."""
        policy = super().server_policy(token_type)
        plain = policy.SecurityPolicyUri == security_policies.SecurityPolicyNone.URI
        encrypted = self.security_policy.Mode == ua.MessageSecurityMode.SignAndEncrypt
        if token_type == ua.UserTokenType.UserName and plain and not encrypted:
            raise InputError(
                f"The server wants {PASSWORD} in clear text. Set {_SETTING}.mode to SignAndEncrypt."
            )
        return policy


async def client_for(settings: OpcUaSettings) -> Client:
    """Not yet connected."""
    client = _Client(settings.url, timeout=ANSWER_SECONDS, watchdog_intervall=ANSWER_SECONDS)
    client.name = client.description = "rlpipe"
    client.session_timeout = _SESSION_MILLISECONDS
    if user := os.environ.get(USER):
        if not settings.security:
            raise InputError(
                f"{USER} needs {_SETTING}. Without it, the password could be read on the network, "
                "or be given to whoever answers at that address."
            )
        client.set_user(user)
        client.set_password(os.environ.get(PASSWORD, ""))
    if settings.security:
        await _secure(client, settings.security)
    return client


async def _secure(client: Client, security: SecuritySettings) -> None:
    own, key = await _load(security, "certificate"), await _load(security, "private_key")
    server = await _load(security, "server_certificate")
    if own.public_key() != key.public_key():
        raise InputError(f"{_SETTING}.private_key is not the key of {_SETTING}.certificate.")
    try:
        # A server expects the client to call itself what its certificate does.
        names = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        client.application_uri = names.get_values_for_type(x509.UniformResourceIdentifier)[0]
    except (x509.ExtensionNotFound, IndexError):
        raise InputError(
            f"{_SETTING}.certificate needs a URI among its alternative names."
        ) from None
    policy = getattr(security_policies, f"SecurityPolicy{security.policy}")
    client.security_policy = policy(server, own, key, ua.MessageSecurityMode[security.mode])
    client.uaclient.set_security(client.security_policy)


async def _load(security: SecuritySettings, setting: str) -> Any:
    path = Path(security.resolve(getattr(security, setting)))
    try:
        content = path.read_bytes()
        form = "pem" if b"-----BEGIN" in content else "der"
        if setting == "private_key":
            return await uacrypto.load_private_key(content, os.getenv(KEY_PASSWORD) or None, form)
        return await uacrypto.load_certificate(content, form)
    except (OSError, ValueError, TypeError) as error:
        hint = f" An encrypted key needs {KEY_PASSWORD}." * (setting == "private_key")
        raise InputError(f"{_SETTING}.{setting}: cannot read {path} ({error}).{hint}") from None


async def refusal(client: Client, error: Exception) -> str | None:
    """Why `client` could not connect, unless another try may do.

    A server tells a client that it distrusts as little as it can, so its endpoints are looked at.
    """
    code, ours = type(error).__name__, client.security_policy
    if code.startswith(("BadUserAccessDenied", "BadIdentityToken")):
        return f"it does not accept the login ({code}). Check {USER} and {PASSWORD}"
    unsecured = Client(client.server_url.geturl(), timeout=ANSWER_SECONDS)
    endpoints = await unsecured.connect_and_get_server_endpoints()
    offered = {_name(each.SecurityPolicyUri, each.SecurityMode): each for each in endpoints}
    if (endpoint := offered.get(wanted := _name(ours.URI, ours.Mode))) is None:
        return f"it offers {', '.join(offered)}, and {_SETTING} asks for {wanted}"
    if not ours.host_certificate:
        return None
    if not (endpoint.ServerCertificate or b"").startswith(ours.peer_certificate or b""):
        return f"its certificate is not the one in {_SETTING}.server_certificate"
    hung_up = isinstance(error, ConnectionError) and not isinstance(error, ConnectionRefusedError)
    if not (hung_up or code.startswith(("BadCertificate", "BadSecurity"))):
        return None
    own = x509.load_der_x509_certificate(ours.host_certificate)
    first, last = own.not_valid_before_utc, own.not_valid_after_utc
    if not first <= datetime.now(UTC) <= last:
        return f"{_SETTING}.certificate is valid only from {first:%Y-%m-%d} to {last:%Y-%m-%d}"
    return (
        f"it does not trust {_SETTING}.certificate ({code}). On the server, move it from the "
        "rejected certificates to the trusted ones"
    )


def _name(policy: str | None, mode: ua.MessageSecurityMode) -> str:
    """As the settings spell it."""
    if mode == ua.MessageSecurityMode.None_:
        return "no security"
    return f"{str(policy).rpartition('#')[2].replace('_', '')} with {mode.name}"
