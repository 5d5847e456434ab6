"""What undoes a replacement."""

from collections.abc import Callable


class Replacement:
    """Lasts until `remove` is called, or to the end of the `with` block that it is used in."""

    def __init__(self, undo: Callable[[], None] | None = None) -> None:
        self._undo = undo

    def remove(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
