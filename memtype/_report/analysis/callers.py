"""Picks the source line that a report blames for some misses."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from memtype._callers import CALLED_FROM, OTHERS, WRAPPER


class Caller(NamedTuple):
    line: str
    """As `file:line`."""
    words: str
    """For display: "LINE (through WRAPPERS)" or, with no wrapper, "LINE (called from ...)"."""
    share: float


class Wrappers:
    """Finds wrappers, such as the line inside a `send()` helper, so that their callers are named.

    A wrapper is a line that only passes its arguments on, or that several other lines call.
    """

    def __init__(self, stacks: Iterable[str]) -> None:
        self._callers: dict[str, set[str]] = defaultdict(set)
        for stack in stacks:
            frames = stack.split(CALLED_FROM)
            for inner, outer in pairwise(frames):
                self._callers[inner].add(outer)

    def leading(self, weights: Mapping[str, float]) -> list[Caller]:
        """The source lines to name for these stacks, in order of weight."""
        sums: dict[str, float] = defaultdict(float)
        words: dict[str, str] = {}
        for stack, weight in sorted(weights.items(), key=lambda item: -item[1]):
            if stack and stack != OTHERS:
                line, text = self.describe(stack)
                sums[line] += weight
                words.setdefault(line, text)
        whole = sum(weights.values()) or 1
        callers = [Caller(line, words[line], weight / whole) for line, weight in sums.items()]
        return sorted(callers, key=lambda caller: -caller.share)

    def describe(self, stack: str) -> tuple[str, str]:
        """The source line that a report blames for this stack, and its text for `Caller.words`."""
        marked = stack.split(CALLED_FROM)
        frames = [frame.removesuffix(WRAPPER) for frame in marked]
        # The innermost frame that has several callers is a wrapper, so blame its caller. If there
        # is no such frame, blame the innermost one. In either case, move outwards past any lines
        # that only pass their arguments on.
        named = next((i for i, f in enumerate(marked[:-1], 1) if len(self._callers[f]) > 1), 0)
        while named < len(marked) - 1 and marked[named].endswith(WRAPPER):
            named += 1
        if named:
            return frames[named], f"{frames[named]} (through {', '.join(reversed(frames[:named]))})"
        outer = f" (called from {', '.join(frames[1:])})" if frames[1:] else ""
        return frames[0], frames[0] + outer
