"""The hosts that `shoal run` spans, how many replicas each has, and which one this is."""

import math
import os
import re
import socket
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, islice, pairwise, product
from typing import NamedTuple

from shoal.base.arguments import brief, parse_whole_number
from shoal.cluster import addresses
from shoal.cluster.text import LARGEST_TEXT, read_text

_MOST_NODES = 100_000
_TOO_MANY = f"There are over {_MOST_NODES:,} hosts, which no job has. Check the list."
_MOST_SLOTS = 4096
_LONGEST_NAME = 253
_LOWEST_PORT = 1024  # Of those that a user may open.
_NOUNS = {"host", "node", "server", "machine", "name", "worker", "gpu", "cpu"}
_HEADINGS = {
    *_NOUNS,
    *(f"{word}s" for word in _NOUNS),
    *("hostname", "hostnames", "nodename", "nodelist", "hostfile", "ip", "ips", "address"),
    *("addresses", "slot", "slots", "count", "cores", "port", "replicas", "processes", "list"),
}


class Host(NamedTuple):
    name: str
    slots: int

    def __str__(self) -> str:
        return addresses.join_address(self.name, self.slots)


def parse_hosts(text: str) -> list[Host]:
    """Read "a:4,b:4". A bare name has one slot, and the slots of a repeated one add up.

    What may well have been meant otherwise, such as a count that looks like a port, is an error.
    """
    return _collect([("--hosts", text)], "--hosts")


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """Read lines such as Open MPI's "a slots=4" or MPICH's "a:4", with comments after "#"."""
    lines = enumerate((line.partition("#")[0] for line in read_text(path).split("\n")), 1)
    filled = list(islice(((n, line) for n, line in lines if line.strip()), _MOST_NODES + 1))
    if len(filled) > _MOST_NODES:
        raise ValueError(f"In {path}: {_TOO_MANY}")
    return _collect([(f"{path}, line {n}", line) for n, line in filled], str(path))


def fill(hosts: Sequence[Host], replicas: int) -> list[Host]:
    """The hosts with just `replicas` slots, taken in order. The last may be left with none."""
    slots = sum(host.slots for host in hosts)
    if replicas > slots:
        raise ValueError(
            f"{replicas} replicas do not fit in the hosts' {slots} slots. Ask for at most {slots}, "
            "or add slots."
        )
    return [
        Host(host.name, max(0, min(host.slots, replicas - ranks.start)))
        for host, ranks in zip(hosts, ranks_by_host(hosts), strict=True)
    ]


def ranks_by_host(hosts: Sequence[Host]) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(host.slots for host in hosts)])]


def name_hosts(hosts: Sequence[Host], ranks: Collection[int]) -> str:
    """The hosts at these positions, as "a, b, c, d and 3 more"."""
    names = [hosts[rank].name for rank in sorted(ranks)]
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def find_host_rank(hosts: Sequence[Host], given: int | None, interface: str | None) -> int:
    """This machine's position among `hosts`: `given`, else by its addresses or its name."""
    own, name = addresses.own_addresses(interface), socket.gethostname().lower()
    if given is not None:
        if not 0 <= given < len(hosts):
            raise ValueError(f"--host-rank must be from 0 to {len(hosts) - 1}, not {given}.")
        return given

    def is_named(host: str) -> bool:
        if addresses.is_address(host):
            return host in own
        return host in ("localhost", name, name.partition(".")[0]) or host.startswith(f"{name}.")

    # Asking a name server about every host is slow, so try the names first.
    found = [rank for rank, host in enumerate(hosts) if is_named(host.name)] or [
        rank for rank, host in enumerate(hosts) if own & addresses.resolve(host.name)
    ]
    if len(found) != 1:
        names = brief([hosts[rank].name for rank in found or range(len(hosts))])
        raise ValueError(
            f"This machine ({name}, at {', '.join(sorted(own))}) is "
            f"{'more than one' if found else 'none'} of the hosts {names}. Give its position in "
            "the list, from 0, with --host-rank."
        )
    return found[0]


def expand(text: str) -> list[str]:
    """The names in Slurm's `gpu-a[08-09,12],b3`. Too many are refused before any is spelled out."""
    names: list[str] = []
    for entry in _split_list(text):
        pieces = re.split(r"\[(.*?)\]", entry, maxsplit=_LONGEST_NAME, flags=re.S)
        ranges = [[_range(part, entry) for part in group.split(",")] for group in pieces[1::2]]
        longest = sum(map(len, pieces[::2])) + sum(max(w for _, w in group) for group in ranges)
        if longest > _LONGEST_NAME:
            raise ValueError(f"{brief(entry)} is too long to be a host's name.")
        count = len(names) + math.prod(sum(len(r) for r, _ in group) for group in ranges)
        if count > _MOST_NODES:
            raise ValueError(
                f"{brief(text)} names over {_MOST_NODES:,} hosts, which no job has. Check its "
                "ranges."
            )
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[f"{n:0{w}}" for r, w in group for n in r] for group in ranges]
        names.extend(map("".join, product(*choices)))
    return names


def _collect(lines: Sequence[tuple[str, str]], source: str) -> list[Host]:
    slots: Counter[str] = Counter()
    entries = 0
    for where, line in lines:
        try:
            if len(lines) > 1 and not entries:
                _refuse_heading(line)
            for name, count in _parse_line(line, is_among_others=len(lines) > 1):
                slots[name] += count
                entries += 1
                if slots[name] > _MOST_SLOTS:
                    raise ValueError(f"{name} has over {_MOST_SLOTS} slots. Check the count.")
                if entries > _MOST_NODES:
                    raise ValueError(_TOO_MANY)
        except ValueError as error:
            raise ValueError(f"In {where}: {error}") from None
    if not slots:
        raise ValueError(f"{source} names no host. List each with its slots, such as `node1:4`.")
    addresses.require_reachable(slots)
    return [Host(*item) for item in slots.items()]


def _parse_line(line: str, is_among_others: bool) -> Iterable[Host]:
    entries: list[tuple[str, dict[str, str]]] = []
    for word in _split_list(re.sub(r" ?([=:]) ?", r"\1", " ".join(line.split()))):
        key, equals, value = word.partition("=")
        key = key.lower().replace("-", "_")
        if not equals:
            entries.append(_split_count(word))
        elif entries and key in ("slots", "max_slots") and key not in entries[-1][1]:
            entries[-1][1][key] = value
        else:
            raise ValueError(f"{brief(word)} is out of place. Write `node1 slots=4` or `node1:4`.")
    if len(entries) > 1 and "," not in line:
        _refuse_doubtful_names(line, [name for name, _ in entries], is_among_others)
    for pattern, counts in entries:
        count = counts.get("slots", counts.get("max_slots", "1"))
        if (slots := parse_whole_number("A count of slots", count)) == 0:
            raise ValueError(f"{brief(pattern)} has 0 slots. Give it some, or leave it out.")
        if pattern.isdecimal():
            raise ValueError(f"{brief(pattern)} is not a host. For slots, write `node1:4`.")
        for name in expand(pattern):
            yield Host(addresses.host_name(name), slots)


def _split_count(word: str) -> tuple[str, dict[str, str]]:
    if addresses.is_address(word):  # The colons are IPv6's.
        return word, {}
    found = re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", word)
    name, count = found.groups() if found else (*word.split(":", 1), None)[:2]
    if not name:
        raise ValueError(f"{brief(word)} lacks a host's name. Write `node1:4`.")
    if re.fullmatch(r"[0-9]++(?:\.[0-9]++)++", name) and not addresses.is_address(name):
        raise ValueError(f"{brief(name)} looks like a mistyped address. Check it.")
    if count and re.fullmatch("[0-9]{4,5}", count) and _LOWEST_PORT <= int(count) < 2**16:
        raise ValueError(
            f"{brief(word)} gives {name} {int(count):,} slots, but {count} looks like a port. Put "
            "the number of replicas after the colon, and the port in --port. If you do mean "
            f"slots, write `{name} slots={count}`."
        )
    return name, {} if count is None else {"slots": count}


def _refuse_heading(line: str) -> None:
    words = re.findall(r"[^\s,;:_\[\]]+", line.lower())
    if words and _HEADINGS.issuperset(words):
        raise ValueError(
            f"{brief(line.strip())} looks like a header, not a host. If it is one, put # before "
            f"it. If not, give its slots, as in `{words[0]}:1`."
        )


def _refuse_doubtful_names(line: str, names: Sequence[str], is_among_others: bool) -> None:
    """For a line with several names, and no commas between them."""
    other = "a header, put # before it; if one host's several names, keep only one"
    if is_mixed := addresses.is_address(names[0]) != addresses.is_address(names[1]):
        other = "one host's address and name, as in /etc/hosts, keep only one"
    if (is_mixed or is_among_others) and not names[1].isdecimal():  # A count has its own error.
        raise ValueError(
            f"{brief(line.strip())} would be {len(names)} hosts. If it is {other}. If they are "
            "different hosts, put commas between them."
        )


def _split_list(text: str) -> list[str]:
    """The entries between commas or spaces, leaving alone the commas in brackets."""
    if len(text) > LARGEST_TEXT or not re.fullmatch(r"(?:[^\[\]]++|\[[^\[\]]*+\])*+", text):
        raise ValueError(f"{brief(text)} is not a list of hosts, such as gpu[01-04,07],b3.")
    found = re.finditer(r"(?:[^\s,\[]++|\[[^\]]*+\])++", text)
    entries = [each[0] for each in islice(found, _MOST_NODES + 1)]
    if max(len(entries), text.count(",")) > _MOST_NODES:
        raise ValueError(_TOO_MANY)
    return entries


def _range(text: str, entry: str) -> tuple[range, int]:
    """The numbers of "08-11", and the width that they are padded to."""
    found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", text)
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(f"{brief(text)} in {brief(entry)} is not a rising range, such as 08-11.")
    return numbers, len(found[1])
