"""Log-probabilities: worked out on the device as one table, and read on the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vlm.devices.batch import Indices
from vlm.devices.transfer import download, upload
from vlm.engine.output import Scores
from vlm.engine.sequences import SequenceTable


def score_table(logprobs: Tensor, token_ids: Tensor, tops: Sequence[int]) -> Tensor:
    """Returns float32 rows: a token's log-probability and rank, then the best tokens' values, then their ids."""
    size = logprobs.shape[1]
    own = logprobs.gather(1, token_ids[:, None])
    values, best = logprobs.topk(size if min(tops) < 0 else min(size, max(1, *tops)))
    return torch.cat((own, (logprobs > own).sum(1, keepdim=True).float() + 1, values, best.float()), dim=1)


def read_scores(row: Indices, top: int, watched: Sequence[float] = ()) -> Scores:
    values, best = row[2:].reshape(2, -1)[:, : None if top < 0 else top].tolist()
    return Scores(float(row[0]), int(row[1]), dict(zip(map(int, best), values, strict=True)), list(watched))


class ScoreReader:
    """Reads the log-probabilities of those rows of a step that ask for them. Making it uploads which they are."""

    def __init__(
        self, table: SequenceTable, rows: Indices, slots: Indices, is_scored: Indices, device: torch.device
    ) -> None:
        """`slots` says where the sampler leaves each row's token."""
        places, self._slots = is_scored.nonzero()[0], slots
        self._keys = places.tolist()
        self._sequences = [table.sequences[row] for row in rows[places]]
        self._places, self._scored_slots = upload(places, device), upload(slots[places], device)
        watched = [(index, token) for index, one in enumerate(self._sequences) for token in one.request.watched]
        self._watched = upload(watched, device, np.int64) if watched else None

    def around(
        self, sample: Callable[[], None], logits: Tensor, last_tokens: Tensor
    ) -> Callable[[], tuple[Indices, dict[int, Scores]]]:
        """Samples, and scores the tokens by the logits from before any penalty or temperature."""
        raw = logits.index_select(0, self._places).log_softmax(-1)
        tops = [sequence.request.sampling.logprobs for sequence in self._sequences]
        sample()
        table = score_table(raw, last_tokens.index_select(0, self._scored_slots).clamp_(min=0), tops)
        watched = () if self._watched is None else (raw[self._watched[:, 0], self._watched[:, 1]],)
        wait = download(torch.cat((last_tokens.float(), table.flatten(), *watched)))  # one copy brings all back
        edges = np.cumsum([len(last_tokens), table.numel(), *(len(one.request.watched) for one in self._sequences)])

        def read() -> tuple[Indices, dict[int, Scores]]:
            tokens, rows, *others = np.split(wait().numpy(), edges[:-1])
            each = zip(self._keys, rows.reshape(len(tops), -1), tops, others, strict=True)
            scores = {place: read_scores(row, top, more.tolist()) for place, row, top, more in each}
            return tokens[self._slots].astype(np.int64), scores

        return read
