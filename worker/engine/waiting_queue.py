"""The waiting queue holds the sequences that are not in the batch."""

from collections import Counter, OrderedDict

from worker.sequence import Sequence


class WaitingQueue:
    """This queue holds the sequences that are not running.

    Requests stand in order of arrival, and each has its own line of sequences.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[int, OrderedDict[Sequence, None]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.request_id, ())

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.request_id, OrderedDict())[sequence] = None
        self._length += 1

    def prepend(self, sequence: Sequence) -> None:
        """Put a sequence first in its line, and its request first in the queue."""
        self.append(sequence)
        self._lines[sequence.request_id].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.request_id, last=False)

    def move_request_to_end(self, request_id: int) -> None:
        self._lines.move_to_end(request_id)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.request_id]
        del line[sequence]
        if not line:
            del self._lines[sequence.request_id]
        self._length -= 1

    def peek(self, running_counts: Counter[int]) -> Sequence:
        """Return the next sequence of the request that has the fewest running.

        On a tie, the request that stands first in the queue wins.
        """
        chosen = next(iter(self._lines))
        for request_id in self._lines:
            if running_counts[request_id] < running_counts[chosen]:
                chosen = request_id
            if running_counts[chosen] == 0:
                break
        return next(iter(self._lines[chosen]))
