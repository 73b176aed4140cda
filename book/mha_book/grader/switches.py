"""How a model is told which mistakes to make."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

# The switches that are on: each a mistake's name, with its variant or "". In a
# family, "name:variant" is one of several ways to make the same mistake.
Bugs = dict[str, str]
Families = tuple[tuple[str, ...], ...]

COMMON = 3  # how many of each family count as common


def variants(name: str, *ways: str) -> tuple[str, ...]:
    return tuple(f"{name}:{way}" for way in ways)


def switched_on(switch: str) -> Bugs:
    """The mistakes of one switch, or of several that are joined by "+"."""
    return dict(part.partition(":")[::2] for part in switch.split("+"))


def mistake_sets(
    families: Sequence[Sequence[str]], size: int, rare: int | None = None
) -> Iterator[Bugs]:
    """Every way to make `size` mistakes, with at most one from each family.

    To keep the search short, at most `rare` of them are uncommon: one, unless there
    are three mistakes.
    """
    rare = int(size < 3) if rare is None else rare
    parsed = [[switch.partition(":")[::2] for switch in family] for family in families]
    for chosen in combinations(parsed, size):
        common = [family[:COMMON] for family in chosen]
        yield from map(dict, product(*common))
        for i in range(size if rare else 0):
            mixed = [*common[:i], chosen[i][COMMON:], *common[i + 1 :]]
            yield from map(dict, product(*mixed))
