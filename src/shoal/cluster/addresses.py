"""Host names and addresses, and which of them are this machine's."""

import ipaddress
import os
import re
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress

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
    if interface is not None and interface not in (interfaces := psutil.net_if_addrs()):
        raise ValueError(
            f"This host has no interface {interface!r}. Use one of {', '.join(sorted(interfaces))}."
        )
    return {address.partition("%")[0] for address in _addresses_of(interface)}


def _addresses_of(interface: str | None) -> list[str]:
    return [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if interface in (None, name) and entry.family in (socket.AF_INET, socket.AF_INET6)
    ]


def interface_address(interface: str | None, peer: str | None) -> str | None:
    """Of the addresses of an interface, or of all, the one that `peer` is likeliest to reach."""
    routed = None if peer is None else _route_to(peer)

    def drawbacks(address: str) -> tuple[bool, ...]:
        parsed = ipaddress.ip_address(address)
        is_other_family = (":" in address) != (":" in (routed or LOOPBACK))
        return parsed.is_loopback, address != routed, parsed.is_link_local, is_other_family

    return min(_addresses_of(interface), key=drawbacks, default=None)


def address_towards(peer: str) -> str | None:
    """The address of this machine that `peer`, and hosts near it, can reach."""
    routed = _route_to(peer)
    if routed is not None and is_loopback(routed) and not is_loopback(peer):
        return interface_address(None, peer)  # Debian maps a host's own name to loopback.
    return routed


def _route_to(peer: str) -> str | None:
    """The address from which traffic to `peer` leaves. Connecting by datagram sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, to in socket.getaddrinfo(peer, DEFAULT_PORT, 0, socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(to)
                numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
                # This adds the interface that a link-local address needs.
                return socket.getnameinfo(probe.getsockname(), numeric)[0]
    return None


def shares_loopback(pid: int) -> bool:
    """False if that process of this machine is in another network namespace."""
    try:
        return os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net")
    except OSError:
        return True


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    place = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
    return socket.create_server(place, family=family, backlog=4096)


def loopback_interface() -> str:
    return "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"


def gloo_interface() -> str:
    """The first interface that the user has named for Gloo, or ""."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]


def leads_to_loopback(host: str) -> bool:
    return is_loopback(host) or is_loopback(_route_to(host) or "")


def address_to_serve(name: str, interface: str | None, peers: Sequence[str] = ()) -> str:
    """The one address at which to listen for hosts, such as `peers`, that call this one `name`."""
    found = sorted(resolve(name), key=lambda address: (":" in address, address))  # IPv4 first.
    if found and peers and (is_loopback(name) or all(map(leads_to_loopback, [name, *peers]))):
        return found[0]
    own, preferred = own_addresses(), _addresses_of(interface or None)
    if named := [each for each in found if each in own and not is_loopback(each)]:
        return next((each for each in named if each in preferred), named[0])
    # The name is loopback here, as on Debian; or a router forwards it to this host.
    if interface and preferred:
        return interface_address(interface, name) or LOOPBACK
    routed = map(_route_to, [name, *peers, socket.gethostname()])
    outward = next((each for each in routed if each and not is_loopback(each)), None)
    return outward or interface_address(None, None) or LOOPBACK


def resolve(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
