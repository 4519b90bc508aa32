"""The calls that a module has had, from which the next batch's are foreseen."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
REMEMBERED_KINDS = 256


class CallHistory(Generic[T]):
    """Calls of one kind differ only in what the documents decide. A kind recurs once enough batches have had it."""

    def __init__(self, enough_batches: int) -> None:
        self.enough_batches, self.batch, self.documents = enough_batches, 0, ""
        self.latest: set[T] = set()  # the calls of the latest batch
        self.batches: dict[Hashable, set[int]] = defaultdict(set)  # the first to have had each kind
        self.waiting: dict[Hashable, set[T]] = defaultdict(set)  # for their kind to recur
        self.returned: set[T] = set()

    def note(self, documents: str, call: T, kind: Hashable) -> set[T]:
        """If the kind recurs, returns those of its calls that it has not returned before."""
        if documents != self.documents:
            self.batch, self.documents, self.latest = self.batch + 1, documents, set()
        if len(self.batches) >= REMEMBERED_KINDS:
            for record in self.latest, self.batches, self.waiting, self.returned:
                record.clear()
        self.latest.add(call)
        if call in self.returned:
            return set()
        self.batches[kind].add(self.batch)
        self.waiting[kind].add(call)
        if len(self.batches[kind]) < self.enough_batches:
            return set()
        self.returned |= self.waiting[kind]
        return self.waiting.pop(kind)
