"""What can go wrong with the server's settings and its port, found before the model loads."""

import errno
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlm.configs.server import ServerSettings
from vlm.core.errors import SettingsError, VlmError
from vlm.runners.protocols.conv_templates import named_template

_BACKLOG = 2048


def check_settings(options: ServerSettings) -> None:
    if (options.api_key or options.api_key_file) and options.controller_address:
        raise SettingsError("api_key cannot be used with controller_address: FastChat's controller sends no key.")
    for name in ("controller_address", "worker_address"):
        if not (getattr(options, name) or "http://").startswith(("http://", "https://")):
            raise SettingsError(f"{name} must be a URL, such as http://localhost:21001.")
    if options.controller_address and options.uds and not options.worker_address:
        raise SettingsError("A controller cannot reach a Unix socket. Give worker_address, or listen on a port.")
    if options.allowed_local_media_path and not Path(options.allowed_local_media_path).expanduser().is_dir():
        raise SettingsError(f"allowed_local_media_path '{options.allowed_local_media_path}' is not a folder.")
    if options.conv_template:
        named_template(options.conv_template)
    if options.ssl_keyfile and not options.ssl_certfile:
        raise SettingsError("ssl_keyfile needs ssl_certfile.")
    if options.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile, "")
        except OSError as error:
            reason = (
                "they are not a matching PEM pair without a password"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise SettingsError(f"Cannot use the certificate {options.ssl_certfile} and its key: {reason}.") from None


@contextmanager
def listening_socket(options: ServerSettings) -> Iterator[socket.socket | None]:
    """Takes the port, or yields None under --preload."""
    if options.preload:
        yield None
        return
    try:
        listener = _on_path(Path(options.uds)) if options.uds else _on_port(options.host, options.port)
    except OSError as error:
        other = "--uds" if options.uds else "--port"
        hint = f" Stop what uses it, or pick another {other}." if error.errno == errno.EADDRINUSE else ""
        place = options.uds or f"{options.host}:{options.port}"
        raise VlmError(f"Cannot listen on {place}: {error.strerror or error}.{hint}") from None
    try:
        yield listener
    finally:
        listener.close()
        if options.uds:
            Path(options.uds).unlink(missing_ok=True)


def _on_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so tokens leave at once
    return listener


def _on_path(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that was killed
    return socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)


def base_url(listener: socket.socket, options: ServerSettings, host: str) -> str:
    host = f"[{host.strip('[]')}]" if ":" in host else host
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{listener.getsockname()[1]}"
