"""How users name some of a pytree's leaves, in `frozen=` and `allow_inf=`."""

import re
from collections.abc import Callable, Sequence

from .._delivery.output import WarnOnce
from .._report.phrases import listed

Selection = bool | str | Sequence[str] | Callable[[str], bool]

# One step of a path: a quoted key, any other key or index, or else an attribute or the argument's own name.
_PART = re.compile(r"""\['(.*?)'\] | \["(.*?)"\] | \[(.*?)\] | (\w+)""", re.VERBOSE)


def path_parts(name: str) -> set[str]:
    """The parts of a leaf's name. Those of `params['mlp'].layers[0]` are `params`, `mlp`, `layers` and `0`."""
    return {"".join(groups) for groups in _PART.findall(name)}


class Selector:
    """A selection, to be applied to the names of a function's leaves.

    Text that is a whole part of some leaf's path selects just the leaves that have that part: `"a"` selects
    `params['a']`, and not everything in `params`. Any other text selects the names that contain it.

    Args:
        selection: True for all leaves, text or a list of texts, or a test of a name.
        argument: The argument that it came in, for messages.
    """

    def __init__(self, selection: Selection, argument: str) -> None:
        self._selection, self._argument = selection, argument
        self._texts: list[str] = []
        self._warn_once = WarnOnce()
        if callable(selection) or isinstance(selection, bool):
            return
        texts = [selection] if isinstance(selection, str) else selection
        if not isinstance(texts, Sequence | set | frozenset) or not all(isinstance(text, str) for text in texts):
            raise TypeError(
                f"{argument} must be a part of a name, a list of them, or a test of a name, but got {selection!r}."
            )
        self._texts = list(texts)

    def among(self, names: Callable[[], Sequence[str]]) -> Callable[[str], bool]:
        """Return a test of whether a name is selected.

        `names` returns all names, and is called only if they are needed.
        """
        if callable(self._selection):
            return self._selection
        if not self._texts:
            return lambda name: self._selection is True

        known = names()
        whole = set().union(*map(path_parts, known)).intersection(self._texts)
        fragments = [text for text in self._texts if text not in whole]
        for text in fragments:
            if not any(text in name for name in known):
                message = f"{self._argument}={text!r} matches nothing. The names are: {listed(known) or 'none'}."
                self._warn_once(text, message)

        def selected(name: str) -> bool:
            return not whole.isdisjoint(path_parts(name)) or any(text in name for text in fragments)

        return selected
