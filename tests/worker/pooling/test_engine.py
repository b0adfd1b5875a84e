"""The pooling engine batches by length, is fair to small requests, and contains failures."""

import threading

import numpy as np
import pytest

from tests.support import PATIENCE, wait_for
from worker.engine.turns import ComputeLock
from worker.errors import GenerationError, QueueFullError
from worker.pooling.engine import BatchLimits, PoolingEngine
from worker.pooling.job import PoolingInput, PoolingJob

RAISES, GIVES_NAN = 13, 17  # The stand-in model fails on inputs of these lengths.


class Bench:
    """This has an engine whose model returns each input's length. It starts on `run`."""

    def __init__(self):
        self.batches = []
        self.engine = PoolingEngine(self._forward, False, BatchLimits(400, 4), ComputeLock())
        self._thread = threading.Thread(target=self.engine.run)

    def _forward(self, inputs):
        lengths = [len(each.token_ids) for each in inputs]
        self.batches.append(lengths)
        if RAISES in lengths:
            raise RuntimeError("a bad input")
        return np.array([[np.nan if n == GIVES_NAN else n] for n in lengths], np.float32)

    def submit(self, lengths):
        job = PoolingJob([PoolingInput(np.zeros(length, np.int32)) for length in lengths])
        self.engine.submit(job)
        return job.future

    def run(self):
        self._thread.start()
        wait_for(lambda: not self.engine._jobs)
        self.engine.stop("The test has ended.")
        self._thread.join(PATIENCE)


def test_inputs_are_batched_by_length_and_returned_in_order():
    bench = Bench()
    lengths = [100, 5, 98, 6, 50, 100, 99, 97, 500]
    future = bench.submit(lengths)
    bench.run()
    assert future.result()[:, 0].tolist() == lengths
    assert bench.batches == [[500], [98, 99, 100, 100], [97], [50], [5, 6]]


def test_a_query_does_not_wait_for_a_bulk_request():
    bench = Bench()
    bench.submit([200] * 100)
    bench.submit([5])
    bench.run()
    assert bench.batches.index([5]) <= 1


@pytest.mark.parametrize("bad_length", [RAISES, GIVES_NAN])
def test_a_bad_input_fails_only_its_own_request(bad_length):
    bench = Bench()
    bad, good = bench.submit([bad_length]), bench.submit([bad_length + 1])
    bench.run()
    assert len(bench.batches[0]) == 2
    assert isinstance(bad.exception(), GenerationError)
    assert good.result().tolist() == [[bad_length + 1]]


def test_a_cancelled_request_is_not_computed_and_frees_the_queue():
    bench = Bench()
    bulk = bench.submit([20] * 128)
    with pytest.raises(QueueFullError):
        bench.submit([5])
    bulk.cancel()
    bench.submit([5])
    bench.run()
    assert bench.batches == [[5]]


def test_a_long_turn_lets_a_waiting_thread_go_first():
    turns, order = ComputeLock(), []

    def take_a_turn():
        with turns:
            order.append("other")

    thread = threading.Thread(target=take_a_turn)
    with turns:
        thread.start()
        wait_for(lambda: len(turns._queue) == 2)
        turns.yield_after(PATIENCE)
        order.append("early")
        turns.yield_after(0)
        order.append("late")
    thread.join()
    assert order == ["early", "other", "late"]
