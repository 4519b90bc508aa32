"""The calls that a module has had, from which the next batch's are foreseen."""

from collections import Counter
from typing import Generic, TypeVar

T = TypeVar("T")
REMEMBERED_CALLS = 256


class CallHistory(Generic[T]):
    def __init__(self) -> None:
        self.documents = ""  # of the latest batch
        self.latest: set[T] = set()  # its calls
        self.batches: Counter[T] = Counter()

    def note(self, documents: str, call: T) -> int | None:
        """Returns the number of batches that have had this call, unless this batch has had it already."""
        if documents != self.documents:
            self.documents, self.latest = documents, set()
        if call in self.latest:
            return None
        if len(self.batches) >= REMEMBERED_CALLS:
            self.batches.clear()
            self.latest.clear()
        self.latest.add(call)
        self.batches[call] += 1
        return self.batches[call]
