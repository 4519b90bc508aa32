"""Checks on the host that the ranks of a group make the same calls, forward and backward.

Ranks meet in the group's c10d store, which reaches every node and never touches the GPU. In a meeting, each appends
its record and counts itself in. The last to arrive compares the records and posts a verdict, for which the others
wait. So a meeting takes a few requests a rank, however many ranks there are.

Layers do not meet. A rank goes on without a word if its call is the one that the group's shared history predicts, so
all that go on have the same call. A rank with any other call asks for a meeting before it sends anything, and so never
gets wrong data. If the others went on, they stall without it, and a thread of theirs then tells it so.
"""

import json
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from usp.distributed.meter import waits
from usp.distributed.stalls import watch_for_stalls
from usp.profiling import phase

Fields = dict[str, Any]
Event = tuple[Any, ...] | None  # a call as history knows it: its options, or `IN_BACKWARD`, and more
REMEMBERED_CALLS = 8192
REMEMBERED_DOCUMENTS = 256
MOST_RANKS = 1 << 24  # the counter of arrivals holds a second number above this

IN_BACKWARD = "the call whose backward is next"
SKIPPED_BACKWARD = (
    "Every rank has to run backward through the same calls. A rank with no labels still needs a loss that depends on "
    "each output: use a sum over its tokens, which is then zero."
)
WENT_ON = {"error": "Other ranks have already begun this call.", "out of step": "went on"}


class CallDescription(NamedTuple):
    """What the ranks have to agree on about a call, in the forms that checking it needs."""

    fields: Fields
    options: str  # the fields as JSON, but for the documents
    documents: str
    differentiable: bool

    @classmethod
    def of(cls, options: Fields, documents: str, differentiable: bool) -> "CallDescription":
        options = options | {"requires_grad": differentiable}
        return cls(options | {"the layout's documents": documents}, json.dumps(options), documents, differentiable)


class Agreement:
    """One rank's side of a group's checks. `ranks` are the group's global ranks, and this one is `ranks[index]`."""

    store: Any
    # The group's shared history.
    following: dict[tuple[Event, int], Event]  # what came next, after each call at each position
    last: Event
    position: int  # the differentiable calls and the backward calls of this step
    has_run_backward: bool
    documents: dict[str, int]  # the latest batches, each with its number
    documents_seen: int

    def __init__(self, store: dist.Store, ranks: list[int], index: int, timeout: timedelta) -> None:
        self.ranks, self.index, self.timeout = ranks, index, timeout
        self.progress = (0, 0)  # the meetings so far, and the calls that went on without one since the last
        self.calls = 0
        self.backward_of_last_meeting = -1  # autograd's number for the pass, if that meeting was in one
        self.broken: str | None = None
        self._forget()
        self._connect(store)

    def enter_call(self, call: CallDescription) -> int:
        """Before a call that communicates. Returns its number, for `enter_backward`."""
        is_recompute = torch._C._current_graph_task_id() >= 0
        if begins_step := self._begins_step(call.documents):
            self.agree(call.fields | {"whether this is a recompute": is_recompute})
            self.enter_batch(call.documents)
        # Each batch has other documents, so history knows them by their age.
        event = call.options, self.documents_seen - self.documents[call.documents], is_recompute
        if not (begins_step or self._goes_on(event)):
            self._meet_and_learn(event, call.fields | {"whether this is a recompute": is_recompute})
        return self._entered(event, call.differentiable)

    def enter_batch(self, documents: str) -> None:
        """Right after a meeting in which the ranks compared `documents`. Their first call then needs no other."""
        if self._begins_step(documents):
            self.has_run_backward, self.position = False, 0
        if documents not in self.documents:
            self._remember(documents)

    def enter_unpredictable_call(self, fields: Fields, own: Any) -> tuple[int, list[Any]]:
        """Before a call for which the ranks need each other's `own`. Also returns those."""
        everyones = self.agree(fields, own)
        if torch._C._current_graph_task_id() < 0 and self.has_run_backward:
            self.has_run_backward, self.position = False, 0
        return self._entered(None, fields["requires_grad"]), everyones

    def enter_backward(self, number: int) -> None:
        """Before the backward of the call `number`. A pass that could begin at one of several calls has a meeting."""
        event = IN_BACKWARD, self.calls - number
        has_met = self.backward_of_last_meeting == torch._C._current_graph_task_id()
        if (self.position > 1 and not (self.has_run_backward or has_met)) or not self._goes_on(event):
            self._meet_and_learn(event, {IN_BACKWARD: number})
        self.has_run_backward, self.last, self.position = True, event, self.position + 1

    @phase("agreement")
    @waits
    def agree(
        self,
        fields: Fields,
        own: Any = None,
        *,
        combine: Callable[[list[Any]], Any] | None = None,
        patience: timedelta | None = None,
    ) -> Any:
        """Meets, and raises ValueError on every rank unless all have equal `fields`.

        Returns the list of each rank's `own` or, so that less travels, what `combine` makes of that list. A field
        "error" says that this rank cannot make the call. After `patience`, this rank raises TimeoutError.
        """
        if self.broken:
            raise RuntimeError(f"These ranks are out of step, so the job has to be restarted. Before: {self.broken}")
        meeting, silent_calls = self.progress
        self.store.append(
            f"{meeting}/records", json.dumps([self.index, silent_calls, fields, own], default=repr) + "\n"
        )
        arrived = self.store.add(f"{meeting}/arrivals", 1 + silent_calls * MOST_RANKS) % MOST_RANKS
        if arrived == len(self.ranks):
            verdict = self._post_verdict(meeting, self._judge(self._records(meeting), combine))
            for key in ("records", "arrivals", "verdict") if meeting else ():
                self.store.delete_key(f"{meeting - 1}/{key}")
        else:
            verdict = self._await_verdict(meeting, patience)
        self.progress, self.backward_of_last_meeting = (meeting + 1, 0), torch._C._current_graph_task_id()
        if "error" in verdict:
            error, cause = verdict["error"], verdict["out of step"]
            if verdict == WENT_ON:
                error = f"{self._difference_from_prediction(fields)} {error}"
            self._forget()
            self.broken = error if cause else None
            raise {"late": RuntimeError, "impatient": TimeoutError}.get(cause, ValueError)(error)
        return verdict["combined"] if combine else [own for own, count in verdict["runs"] for _ in range(count)]

    def report_stall(self) -> None:
        """If a rank waits to meet about a call with which this one went on, ends its wait."""
        meeting, silent_calls = self.progress
        their_silent_calls, arrived = divmod(self.store.add(f"{meeting}/arrivals", 0), MOST_RANKS)
        if their_silent_calls < arrived * silent_calls:
            self._post_verdict(meeting, WENT_ON)

    def _difference_from_prediction(self, fields: Fields) -> str:
        rank, predicted = self.ranks[self.index], self.following.get((self.last, self.position))
        if "error" in fields:
            return f"On rank {rank}: {fields['error']}"
        if IN_BACKWARD in fields or (predicted and predicted[0] == IN_BACKWARD):
            return f"Ranks disagree on {IN_BACKWARD}. {SKIPPED_BACKWARD}"
        for name, usual in json.loads(predicted[0]).items() if predicted else ():
            if name in fields and json.dumps(fields[name]) != json.dumps(usual):
                return f"Ranks disagree on {name}: rank {rank} has {fields[name]}, where others have {usual}."
        return f"Rank {rank} has other documents than the rest of its group, or makes other calls."

    def _begins_step(self, documents: str) -> bool:
        is_recompute = torch._C._current_graph_task_id() >= 0
        return documents not in self.documents or (self.has_run_backward and not is_recompute)

    def _goes_on(self, event: Event) -> bool:
        """Whether history predicts this call, so that it needs no meeting."""
        if self.broken or self.following.get((self.last, self.position)) != event:
            return False
        self.progress = self.progress[0], self.progress[1] + 1
        return True

    def _meet_and_learn(self, event: Event, fields: Fields) -> None:
        self.agree(fields)
        if len(self.following) >= REMEMBERED_CALLS:
            self.following.clear()
        self.following[self.last, self.position] = event

    def _entered(self, event: Event, differentiable: bool) -> int:
        self.last, self.position, self.calls = event, self.position + differentiable, self.calls + 1
        return self.calls

    def _remember(self, documents: str) -> None:
        if len(self.documents) >= REMEMBERED_DOCUMENTS:
            del self.documents[next(iter(self.documents))]
        self.documents_seen = self.documents[documents] = self.documents_seen + 1

    def _forget(self) -> None:
        self.following, self.last, self.position, self.has_run_backward = {}, None, 0, False
        self.documents, self.documents_seen = {}, 0

    def _connect(self, store: dist.Store) -> None:
        """Finds a prefix that is new for all ranks: a store may still hold the records of a job that was restarted."""
        lobby, greeting = dist.PrefixStore("usp", store), uuid.uuid4().hex
        if self.index:
            lobby.set(f"greeting/{self.index}", greeting)
            lobby.wait([f"answer/{greeting}"], self.timeout)
            self.store = dist.PrefixStore(lobby.get(f"answer/{greeting}").decode(), lobby)
            self.store.add("joined", 1)
        else:
            self.store, answered, start = dist.PrefixStore(greeting, lobby), set[bytes](), time.monotonic()
            keys = [f"greeting/{index}" for index in range(1, len(self.ranks))]
            while self.store.add("joined", 0) < len(keys):  # a greeting may be an old one, to be replaced later
                lobby.wait(keys, self.timeout)
                for theirs in set(lobby.multi_get(keys)) - answered:
                    lobby.set(f"answer/{theirs.decode()}", greeting)
                    answered.add(theirs)
                if (waited := time.monotonic() - start) > self.timeout.total_seconds():
                    raise RuntimeError(f"Not all of the ranks {self.ranks} built USPAttention within {self.timeout}.")
                time.sleep(min(0.1, waited / 4))
        watch_for_stalls(self)

    def _records(self, meeting: int) -> list[Any]:
        return sorted(json.loads(b"[%b]" % b",".join(self.store.get(f"{meeting}/records").splitlines())))

    def _post_verdict(self, meeting: int, verdict: Fields) -> Fields:
        """The first verdict stands."""
        return json.loads(self.store.compare_set(f"{meeting}/verdict", "", json.dumps(verdict)))

    def _await_verdict(self, meeting: int, patience: timedelta | None) -> Fields:
        try:
            self.store.wait([f"{meeting}/verdict"], patience or self.timeout)
        except RuntimeError:
            arrived = {record[0] for record in self._records(meeting)}
            late = [rank for index, rank in enumerate(self.ranks) if index not in arrived]
            error = f"Ranks {late} did not follow within {patience}."
            if patience is None:
                error = (
                    f"Ranks {late} did not make this attention call within {self.timeout}. They may have died or "
                    "skipped it: every rank of the group has to make the same calls, even with no tokens."
                )
            return self._post_verdict(meeting, {"error": error, "out of step": "impatient" if patience else "late"})
        # With a value that it does not have, this reads the key in one request, where `get` makes two.
        return json.loads(self.store.compare_set(f"{meeting}/verdict", "?", "?"))

    def _judge(self, records: list[Any], combine: Callable[[list[Any]], Any] | None) -> Fields:
        _, silent_calls, fields, owns = map(list, zip(*records, strict=True))
        if len(set(silent_calls)) > 1:
            return WENT_ON
        if any(each != fields[0] for each in fields) or "error" in fields[0]:
            return {"error": _difference(list(zip(self.ranks, fields, strict=True))), "out of step": None}
        if combine:
            return {"combined": combine(owns)}
        return {"runs": [(own, len(list(run))) for own, run in groupby(owns)]}


@contextmanager
def failing_together(agreement: Agreement | None) -> Iterator[None]:
    """Tells the other ranks of this one's bad arguments, so that they raise and do not wait."""
    try:
        yield
    except (ValueError, TypeError) as error:
        try:
            if agreement:
                agreement.agree({"error": str(error)})
        except ValueError as shared:
            raise type(error)(shared if str(error) in str(shared) else error) from None
        raise


def _difference(rows: list[tuple[int, Fields]]) -> str:
    """Names a rank that differs from most."""
    for rank, fields in rows:
        if "error" in fields:
            return f"On rank {rank}: {fields['error']}"
    names = dict.fromkeys(name for _, fields in rows for name in fields)
    for name in sorted(names, key=lambda name: name != IN_BACKWARD):
        values = [json.dumps(fields.get(name), sort_keys=True) for _, fields in rows]
        usual = Counter(values).most_common(1)[0][0]
        for (rank, _), value in zip(rows, values, strict=True):
            if value != usual:
                remedy = SKIPPED_BACKWARD if name == IN_BACKWARD else "Pass the same on every rank of the group."
                if name != IN_BACKWARD and any(name not in fields for _, fields in rows):
                    remedy = "They are at different places in the script, and all have to make the same calls."
                other = rows[values.index(usual)][0]
                return f"Ranks disagree on {name}: rank {rank} has {value} and rank {other} has {usual}. {remedy}"
    return "The ranks of this group make different calls."
