"""This module puts tool results in the order of their calls.

Clients run parallel calls at once, and send each result with its call's id as it finishes. Most
chat templates write no ids, so the model can pair results with calls only by their order.
"""

from dataclasses import dataclass, field

from worker.inputs.message_transforms import Messages
from worker.request_types.json_values import Json

NO_RESULT = "This call has no result."


def sort_results_by_call(messages: Messages) -> Messages:
    """Reorder tool results, so that the n-th one after an assistant message answers call n."""
    matcher = _ResultMatcher()
    for message in messages:
        matcher.add(message)
    ordered_messages: Messages = []
    for tool_round in matcher.rounds:
        ordered_messages += tool_round.ordered_messages()
    return ordered_messages


@dataclass
class _ToolRound:
    """A round is an assistant message with tool calls, and all up to the next such message."""

    calls: list[Json] = field(default_factory=list)
    # These are the round's messages other than the results. The one with the calls is the first.
    other_messages: Messages = field(default_factory=list)
    results_by_call_index: dict[int, Json] = field(default_factory=dict)
    # No call has the id of one of these results.
    unmatched_results: Messages = field(default_factory=list)
    # Each of these answers a call that already has a result, and could not be merged into that.
    repeated_results: Messages = field(default_factory=list)
    # The client put each result after this many of the other messages.
    result_positions: list[int] = field(default_factory=list)

    def reserve_result_position(self) -> None:
        """Record that the client put a result after the messages that have been added so far."""
        self.result_positions.append(len(self.other_messages))

    def ends_with_result(self) -> bool:
        return self.result_positions[-1] == len(self.other_messages)

    def ordered_messages(self) -> Messages:
        """Return the round's messages, with the sorted results where the client's results stood."""
        results = self._ordered_results()
        # There may be more results than positions: placeholders, and results that arrived in a
        # later round. They follow the last result, or else the message with the calls.
        positions = list(self.result_positions)
        last_position = positions[-1] if positions else 1
        positions += [last_position] * (len(results) - len(positions))

        ordered: Messages = []
        num_written = 0
        for position, result in zip(positions, results, strict=True):
            ordered += self.other_messages[num_written:position]
            ordered.append(result)
            num_written = position
        return ordered + self.other_messages[num_written:]

    def _ordered_results(self) -> Messages:
        """Return a result for each call in order, and then the results that answer no call."""
        extra_results = self._pair_unmatched_results() + self.repeated_results
        # A gap would move every later result to the wrong call, so it gets a placeholder. The
        # last calls need none, unless extra results follow.
        if extra_results:
            num_calls = len(self.calls)
        else:
            num_calls = max(self.results_by_call_index, default=-1) + 1
        placeholder = {"role": "tool", "content": NO_RESULT}
        results = []
        for index, call in enumerate(self.calls[:num_calls]):
            result = self.results_by_call_index.get(index, placeholder)
            results.append({**result, "tool_call_id": call["id"]})
        return results + extra_results

    def _pair_unmatched_results(self) -> Messages:
        """Pair results with calls by function name, and then by order. Return those left over."""
        # Each list is a stack, with the earliest call on top.
        call_indices_by_name: dict[str, list[int]] = {}
        for index in reversed(self._unanswered_call_indices()):
            name = self.calls[index]["function"]["name"]
            call_indices_by_name.setdefault(name, []).append(index)

        unpaired_results = []
        for result in self.unmatched_results:
            name = str(result.get("name") or result.get("tool_name"))
            if call_indices := call_indices_by_name.get(name):
                self.results_by_call_index[call_indices.pop()] = result
            else:
                unpaired_results.append(result)

        unanswered_indices = self._unanswered_call_indices()
        self.results_by_call_index.update(zip(unanswered_indices, unpaired_results, strict=False))
        return unpaired_results[len(unanswered_indices) :]

    def _unanswered_call_indices(self) -> list[int]:
        all_indices = range(len(self.calls))
        return [index for index in all_indices if index not in self.results_by_call_index]


@dataclass(frozen=True)
class _CallLocation:
    """A location names one tool call by its round and its index in that round."""

    tool_round: _ToolRound
    index: int


class _ResultMatcher:
    """A matcher splits a conversation into rounds, and pairs results with calls by their ids."""

    def __init__(self) -> None:
        self.rounds = [_ToolRound()]  # The first round holds the messages before any call.
        # Some clients use an id again in each round, or for each call of a round. So an id maps
        # to a stack of the latest round's calls that have it, with the earliest call on top.
        self._unanswered_calls: dict[str, list[_CallLocation]] = {}
        self._answered_calls: dict[str, _CallLocation] = {}

    def add(self, message: Json) -> None:
        if calls := message.get("tool_calls"):
            self._start_round(message, calls)
        elif message["role"] == "tool":
            self._add_result(message)
        else:
            self.rounds[-1].other_messages.append(message)

    def _start_round(self, message: Json, calls: list[Json]) -> None:
        tool_round = _ToolRound(calls=calls, other_messages=[message])
        self.rounds.append(tool_round)
        calls_by_id: dict[str, list[_CallLocation]] = {}
        for index in reversed(range(len(calls))):
            call_id = calls[index]["id"]
            if call_id != "":
                calls_by_id.setdefault(call_id, []).append(_CallLocation(tool_round, index))
        self._unanswered_calls.update(calls_by_id)

    def _add_result(self, result: Json) -> None:
        current_round = self.rounds[-1]
        call_id = str(result.get("tool_call_id") or "")
        if self._unanswered_calls.get(call_id):
            call = self._unanswered_calls[call_id].pop()
            self._answered_calls[call_id] = call
            call.tool_round.results_by_call_index[call.index] = result
            if call.tool_round is current_round:  # Otherwise the result moves back to its round.
                current_round.reserve_result_position()
        elif call_id in self._answered_calls:
            self._add_repeated_result(result, self._answered_calls[call_id])
        else:
            current_round.unmatched_results.append(result)
            current_round.reserve_result_position()

    def _add_repeated_result(self, result: Json, call: _CallLocation) -> None:
        """Merge a call's further result into its first, if the conversation has not moved on."""
        current_round = self.rounds[-1]
        if call.tool_round is current_round and current_round.ends_with_result():
            first_result = current_round.results_by_call_index[call.index]
            content = f"{first_result['content']}\n{result['content']}"
            current_round.results_by_call_index[call.index] = {**first_result, "content": content}
        else:
            current_round.repeated_results.append(result)
            current_round.reserve_result_position()
