"""Putting tool results in the order of their calls.

Clients run parallel calls at once, and send each result with its call's id as it finishes. Most
chat templates write no ids, so the model can pair results with calls only by their order.
"""

from dataclasses import dataclass, field

from worker.request_types.json_values import Json

NO_RESULT = "This call has no result."


@dataclass
class _Round:
    """An assistant turn with tool calls, and all that follows it up to the next such turn."""

    calls: list[Json] = field(default_factory=list)
    turns: list[Json] = field(default_factory=list)  # all but the results
    results: dict[int, Json] = field(default_factory=dict)  # by the index of their call
    unmatched: list[Json] = field(default_factory=list)  # results whose id is that of no call
    repeated: list[Json] = field(default_factory=list)  # more results for an earlier round's calls
    slots: list[int] = field(default_factory=list)  # how many of `turns` precede each result

    def ordered_turns(self) -> list[Json]:
        """Return the round's turns, with the ordered results where the given ones stood."""
        results = self._ordered_results()
        last_slot = self.slots[-1] if self.slots else 1
        slots = self.slots + [last_slot] * (len(results) - len(self.slots))
        ordered: list[Json] = []
        written = 0
        for slot, result in zip(slots, results, strict=True):
            ordered += self.turns[written:slot]
            ordered.append(result)
            written = slot
        return ordered + self.turns[written:]

    def _ordered_results(self) -> list[Json]:
        extra = self._pair_unmatched() + self.repeated
        # A gap would move every later result to the wrong call.
        count = len(self.calls) if extra else max(self.results, default=-1) + 1
        paired = []
        for index, call in enumerate(self.calls[:count]):
            result = self.results.get(index, {"role": "tool", "content": NO_RESULT})
            paired.append({**result, "tool_call_id": call["id"]})
        return paired + extra

    def _pair_unmatched(self) -> list[Json]:
        """Pair by the function's name, and failing that by order. Return the results left over."""
        free_by_name: dict[str, list[int]] = {}
        for index in reversed(self._unanswered()):
            free_by_name.setdefault(self.calls[index]["function"]["name"], []).append(index)
        nameless = []
        for result in self.unmatched:
            name = str(result.get("name") or result.get("tool_name"))
            if free := free_by_name.get(name):
                self.results[free.pop()] = result
            else:
                nameless.append(result)
        unanswered = self._unanswered()
        self.results.update(zip(unanswered, nameless, strict=False))
        return nameless[len(unanswered) :]

    def _unanswered(self) -> list[int]:
        return [index for index in range(len(self.calls)) if index not in self.results]


def in_call_order(turns: list[Json]) -> list[Json]:
    """Return the turns with the n-th result after an assistant turn answering its n-th call."""
    rounds = [_Round()]
    # Some clients use an id again in each turn, or for each call of a turn.
    waiting: dict[str, list[tuple[_Round, int]]] = {}  # the call to answer next is the last
    answered: dict[str, tuple[_Round, int]] = {}
    for turn in turns:
        if calls := turn.get("tool_calls"):
            rounds.append(_Round(calls))
            by_id: dict[str, list[tuple[_Round, int]]] = {}
            for index in reversed(range(len(calls))):
                by_id.setdefault(calls[index]["id"], []).append((rounds[-1], index))
            by_id.pop("", None)
            waiting.update(by_id)
        current = rounds[-1]
        if turn["role"] != "tool" or calls:
            current.turns.append(turn)
            continue

        call_id = str(turn.get("tool_call_id") or "")
        if waiting.get(call_id):
            owner, index = answered[call_id] = waiting[call_id].pop()
            owner.results[index] = turn
            if owner is not current:
                continue
        elif call_id in answered:
            owner, index = answered[call_id]
            if owner is current and current.slots[-1] == len(current.turns):
                earlier = owner.results[index]
                text = f"{earlier['content']}\n{turn['content']}"
                owner.results[index] = {**earlier, "content": text}
                continue
            current.repeated.append(turn)
        else:
            current.unmatched.append(turn)
        current.slots.append(len(current.turns))
    return [turn for one_round in rounds for turn in one_round.ordered_turns()]
