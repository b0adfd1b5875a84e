"""This module reads whole logits from a worker, which no route gives."""

from dataclasses import replace

import torch
from torch import Tensor

from worker import ModelWorker
from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.kv_cache.page_pool import pages_for
from worker.sequence import SequenceInfo


def served_logits(worker: ModelWorker, texts: list[list[int]], adapter: int = 0) -> Tensor:
    """Return the logits of every position of the texts.

    This goes straight to the runner and overwrites its KV cache. The worker must be idle, and is of
    no use afterwards.
    """
    runner = worker.engine.runner
    layout = runner.traits.cache_layout
    num_groups = len(layout.groups) if layout else 0
    rows = []
    for token_ids in texts:
        tables = page_tables_on(range(pages_for(len(token_ids))), num_groups)
        chunk = Chunk.of(SequenceInfo(token_ids, adapter=adapter), page_tables=tables)
        output = runner.run(ForwardBatch((replace(chunk, num_logits=chunk.size),)))
        rows.append(torch.tensor(output.logits.numpy()))
    return torch.cat(rows)
