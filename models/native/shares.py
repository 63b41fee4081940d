"""Each rank's share of a split model."""

from vlm.core.errors import SettingsError
from vlm.devices.ranks import Ranks


def _part(total: int, index: int, parts: int, unit: int = 1) -> range:
    """Returns one of `parts` ranges. Later ones are larger, since rank 0 also holds the tower and the output layer."""
    units = -(-total // unit)
    return range(units * index // parts * unit, min(total, units * (index + 1) // parts * unit))


def split_columns(inner: int, ranks: Ranks) -> range:
    """Returns a rank's part of an MLP's inner width. Where it can, it cuts between a quantised matrix's groups."""
    unit = next((size for size in (128, 32) if inner >= 3 * size * ranks.size or inner % (size * ranks.size) == 0), 1)
    return _part(inner, ranks.rank, ranks.size, unit)


def split_heads(query: int, kv: int, rank: int, size: int) -> tuple[range, range]:
    """Returns a rank's query and KV heads. Shares may be uneven, and several ranks may keep copies of one KV head."""
    group = query // kv
    if size > query:
        raise SettingsError(f"This model has {query} attention heads, so it cannot be split {size} ways.")
    if size <= kv:
        own = _part(kv, rank, size)
        return range(own.start * group, own.stop * group), own
    head = next(head for head in range(kv) if rank in _part(size, head, kv))
    sharers = _part(size, head, kv)
    own = _part(group, sharers.index(rank), len(sharers))
    return range(head * group + own.start, head * group + own.stop), range(head, head + 1)
