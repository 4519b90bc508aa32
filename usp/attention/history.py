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
        self.is_reported: dict[Hashable, dict[T, bool]] = defaultdict(dict)  # for each kind's calls

    def note(self, documents: str, call: T, kind: Hashable) -> list[T]:
        """If the kind recurs, returns those of its calls that it has not returned before."""
        if documents != self.documents:
            self.batch, self.documents, self.latest = self.batch + 1, documents, set()
        if max(len(self.batches), len(self.latest)) >= REMEMBERED_KINDS:
            self.batches.clear()
            self.is_reported.clear()
            self.latest.clear()
        self.latest.add(call)
        batches, is_reported = self.batches[kind], self.is_reported[kind]
        is_reported.setdefault(call, False)
        if len(batches) < self.enough_batches:
            batches.add(self.batch)
        new = [each for each in is_reported if not is_reported[each]] if len(batches) == self.enough_batches else []
        is_reported.update(dict.fromkeys(new, True))
        return new
