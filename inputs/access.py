"""Which files and hosts a server's clients may name."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path

from vlm.core.errors import InputError, shorten

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # older Pythons call most of it global


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """Refuses loopback, private, link-local, shared, reserved and multicast addresses, also inside an IPv6 one."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS
    inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address in _GLOBAL_UNICAST and address.is_global


@dataclass(frozen=True)
class Access:
    """Which local files and hosts a server's clients may name."""

    folder: Path | None = None  # resolved
    hosts: tuple[str, ...] = ()  # if there are any, only these, whatever their addresses
    upload: Callable[[str], tuple[str, Path]] | None = None  # returns the name and the place of a file, by its id

    def local_file(self, name: str) -> Path:
        """Returns an allowed file's path. Every refusal reads the same, so that it does not tell which files exist."""
        try:
            path = self.folder and (self.folder / name).resolve()
            if self.folder and path and path.is_relative_to(self.folder) and path.is_file():
                return path
        except (OSError, ValueError, RuntimeError):
            pass
        raise InputError(
            f"Cannot read {shorten(name)}: it is not a URL, a data URI, or a file under --allowed-local-media-path."
        )

    def addresses(self, host: str) -> list[str]:
        """Returns where to connect for this host, or raises a ValueError if it may not be reached."""
        is_named = _plain(host) in map(_plain, self.hosts)
        if self.hosts and not is_named:
            raise ValueError(f"{shorten(host)} is not among --allowed-media-domains")
        found = list(
            dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        )
        if not is_named and not all(is_public(ip_address(address)) for address in found):
            raise ValueError(f"{shorten(host)} is not a public address, and --allowed-media-domains does not name it")
        return found


def _plain(host: str) -> str:
    return host.lower().strip("[]").rstrip(".")
