"""Tells a misspelt field, which its sender must hear of, from one meant for another server."""

import re
from collections.abc import Collection
from functools import cache
from itertools import islice

from despina.errors import invalid, quoted

#: Fields of other APIs that happen to look like one of ours.
_LOOKALIKES = frozenset({"image", "mode", "models", "speed"})
#: From this many letters on a name may have one slip, and from that many two.
_ONE_SLIP, _TWO_SLIPS = 4, 10
# No client sends more or longer unknown names, and each takes time.
_MAX_CHECKED, _MAX_LENGTH = 64, 40


def refuse_near_misses(given: Collection[str], known: frozenset[str]) -> None:
    """A near miss does no harm beside the name itself, as when a client sends both cases."""
    unknown = (name for name in given if name not in known and name not in _LOOKALIKES)
    for name in islice(unknown, _MAX_CHECKED):
        if len(name) > _MAX_LENGTH:
            continue
        index = _names_by_remainder(known)
        # The longest remainder has the closest name.
        found = max(_remainders(name) & index.keys(), key=lambda s: (len(s), s), default=None)
        if found and index[found] not in given:
            raise invalid(f"Unknown field {quoted(name)}. Did you mean '{index[found]}'?", name)


@cache
def _names_by_remainder(names: frozenset[str]) -> dict[str, str]:
    longest_first = sorted(names, key=lambda name: (len(name), name), reverse=True)
    return {remainder: name for name in longest_first for remainder in _remainders(name)}


def _remainders(name: str) -> set[str]:
    """What is left when letters are dropped. Names that are a slip apart have one in common."""
    letters = re.sub("[-_ ]", "", name.lower())
    found = {letters}
    for _ in range((len(letters) >= _ONE_SLIP) + (len(letters) >= _TWO_SLIPS)):
        found |= {each[:at] + each[at + 1 :] for each in found for at in range(len(each))}
    return found
