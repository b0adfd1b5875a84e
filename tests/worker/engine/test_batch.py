"""These tests give the fused runner a `ForwardBatch` directly."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch

from tests.support import save_tiny
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.sequence import SequenceInfo


def test_a_batch_lays_its_chunks_end_to_end():
    decode = Chunk.of(SequenceInfo(list(range(18)), adapter=2), 17, None, page_tables_on([3, 1], 2))
    prefill = Chunk.of(SequenceInfo([7, 8, 9, 6]), 1, 3, page_tables_on([4], 2))
    batch = ForwardBatch((decode, prefill))
    assert batch.token_ids.tolist() == [17, 8, 9]
    assert batch.positions.tolist() == [17, 1, 2]
    assert batch.adapters.tolist() == [2, 0, 0]
    assert batch.logits_rows == (0,)
    assert batch.page_tables.tolist() == [[6, 2, 8], [7, 3, 9]]
    assert batch.slots.tolist() == [[33, 129, 130], [49, 145, 146]]
    with pytest.raises(ValueError, match="read-only"):
        batch.positions[0] = 0
    with pytest.raises(FrozenInstanceError):
        batch.chunks = ()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_embeddings_go_in_and_hidden_states_come_out(load, tmp_path, kernels):
    folder, model = save_tiny(tmp_path, "llama")
    embeds = np.random.RandomState(0).randn(5, 64).astype(np.float32)
    with torch.inference_mode():
        expected = model.model(inputs_embeds=torch.tensor(embeds)[None]).last_hidden_state[0]
    chunk = Chunk.of(SequenceInfo([0] * 5), page_tables=page_tables_on([0]))
    batch = ForwardBatch((chunk,), input_embeds=embeds, return_hidden_states=True)
    output = load(folder, kernels=kernels).engine.runner.run(batch)
    np.testing.assert_allclose(output.hidden_states, expected, atol=1e-4)
