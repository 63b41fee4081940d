"""Log-probabilities: worked out on the device as one table, and read on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm.core.events import Logprob, TokenLogprobs
from vlm.models.prompts.tokenizer import Tokenizer


def score_table(logprobs: Tensor, token_ids: Tensor, tops: Sequence[int]) -> Tensor:
    """Returns float32 rows: a token's log-probability and rank, then the best tokens' values, then their ids."""
    size = logprobs.shape[1]
    own = logprobs.gather(1, token_ids[:, None])
    values, best = logprobs.topk(size if min(tops) < 0 else min(size, max(1, *tops)))
    return torch.cat((own, (logprobs > own).sum(1, keepdim=True).float() + 1, values, best.float()), dim=1)


def read_scores(
    row: Tensor, token_id: int, top: int, tokenizer: Tokenizer, watched: dict[int, float] | None = None
) -> TokenLogprobs:
    """Reads one row of the table: the token's own entry, then those of the `top` likeliest.

    `watched` has further tokens' log-probabilities, which get the rank 0.
    """

    def entry(candidate: int, logprob: float, rank: int) -> Logprob:
        raw = tokenizer.token_bytes(candidate)
        return Logprob(logprob, rank, raw.decode(errors="replace"), raw)

    entries = {token_id: entry(token_id, float(row[0]), int(row[1]))}
    values, best = row[2:].view(2, -1)[:, : None if top < 0 else top].tolist()
    for rank, (value, candidate) in enumerate(zip(values, map(int, best), strict=True), start=1):
        entries[candidate] = entry(candidate, value, rank)
    return entries | {key: Logprob(value, 0, "", b"") for key, value in (watched or {}).items() if key not in entries}
