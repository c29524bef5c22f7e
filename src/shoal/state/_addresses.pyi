from typing import Any

def held_by(holders: list[Any], /) -> object:
    """A digest of the addresses in each holder: what the collector sees there, and a dict's keys.

    Keep those objects alive while it is in use, or another could take the address of one.
    """
