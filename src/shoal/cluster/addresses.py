"""Host names and addresses, and which of them are this machine's."""

import ipaddress
import re
import socket
from collections.abc import Collection

import psutil

from shoal.base.arguments import brief, parse_whole_number

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500  # As torchrun's.


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_address(host) else host == "localhost"


def host_name(text: str) -> str:
    """The one spelling of a host's name or address. Raises `ValueError` if it is neither."""
    if is_address(text):
        return str(ipaddress.ip_address(text))
    if len(text) > 253 or not re.fullmatch(r"(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", text, re.ASCII):
        raise ValueError(f"{brief(text)} is not a host's name or address.")
    return text.lower()


def port_number(text: str, what: str) -> int:
    port = parse_whole_number(what, text)
    if not 0 < port < 2**16:
        raise ValueError(f"{what} must be from 1 to 65535, not {port}.")
    return port


def split_address(address: object) -> tuple[str, int]:
    """The host and port of "a:2222" or "[::1]:2222"."""
    form = r"(?:grpc://)?(?:\[([^\]]+)\]|([^:]+)):([^:]+)"
    if not isinstance(address, str) or not (found := re.fullmatch(form, address.strip())):
        raise ValueError(f"{brief(address)} is not a host and a port, such as 'node1:2222'.")
    return host_name(found[1] or found[2]), port_number(found[3], f"The port of {brief(address)}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def require_reachable(hosts: Collection[str]) -> None:
    """Raise if loopback is listed beside real hosts, each of which would take it for itself."""
    local = [host for host in hosts if is_loopback(host)]
    if local and len(local) < len(hosts):
        other = next(host for host in hosts if not is_loopback(host))
        raise ValueError(
            f"{other} cannot reach another machine as {local[0]}. Use that machine's real name "
            "or address."
        )


def own_addresses(interface: str | None = None) -> set[str]:
    """The addresses of one of this machine's interfaces, or of all. Nothing is sent to ask."""
    interfaces = psutil.net_if_addrs()
    if interface is not None and interface not in interfaces:
        raise ValueError(
            f"This host has no interface {interface!r}. Use one of {', '.join(sorted(interfaces))}."
        )
    return {
        entry.address.partition("%")[0]
        for name, entries in interfaces.items()
        for entry in entries
        if interface in (None, name) and entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
