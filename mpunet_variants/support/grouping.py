"""Group items by one key, or by any of several."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def by_key(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items of each key, in their order. Any other key gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    return list(by_key(items, key).values())


def connected(evidence: dict[str, list[str]]) -> tuple[list[int], set[str]]:
    """For each case, one case that stands for all that share any key with it; and the evidence that joined some."""
    leaders = list(range(len(next(iter(evidence.values())))))

    def leader(at: int) -> int:
        while leaders[at] != at:
            leaders[at] = leaders[leaders[at]]
            at = leaders[at]
        return at

    joining = set()
    for origin, keys in evidence.items():
        firsts: dict[str, int] = {}
        for at, key in enumerate(keys):
            if key and leader(at) != (other := leader(firsts.setdefault(key.casefold(), at))):
                leaders[leader(at)] = other
                joining.add(origin)
    return [leader(at) for at in range(len(leaders))], joining
