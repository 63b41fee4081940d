// Attention over the paged cache, for prompts, decodes and vision towers alike.
//
// A tile is a few queries that share one KV head. Its scores are kept whole, not folded in online, and masked keys
// add exactly zero. So a query's result does not depend on the chunk or the batch that it came in.

constexpr int kPageVectors = kPageTokens / kLanes;

struct Page {
  const float* keys;
  i64 first, count;  // the positions it holds
};

struct QueryTile {
  i64 sequence, kv_head, first_row, rows;  // a row is (token, query head of the group)
};

inline i64 value_floats(const Heads& heads) { return round_up(heads.size, kPageTokens); }
inline i64 page_floats(const Heads& heads) { return kPageTokens * (heads.size + value_floats(heads)); }

inline float* find_page(const AttentionArguments& args, i64 sequence, i64 kv_head, i64 position) {
  const Cache& cache = args.cache;
  const i64 block = args.batch.blocks[args.batch.table_starts[sequence] + position / cache.block_size];
  const i64 page = kv_head * ceil_div(cache.block_size, kPageTokens) + position % cache.block_size / kPageTokens;
  return cache.data + block * cache.block_stride + page * page_floats(args.heads);
}

inline float* head_row(const HeadRows& rows, i64 token, i64 head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

inline i64 position_of(const Batch& batch, i64 sequence, i64 token) {
  return batch.lengths[sequence] - (batch.query_starts[sequence + 1] - token);
}

// The work of one call, listed once and used by every layer that has these heads.
struct AttentionPlan {
  QueryTile* tiles;
  i64 tile_count, most_pages, floats_per_worker;
  Page* pages;
  float* floats;

  void fill(const Batch& batch, const Heads& heads, i64 block_size, int team_size) {
    const i64 group = heads.query / heads.kv;
    tiles = tile_memory.reserve((batch.query_starts[batch.sequences] * group / kRows + batch.sequences) * heads.kv);
    tile_count = 0;
    i64 longest = 0;
    for (i64 sequence = 0; sequence < batch.sequences; ++sequence) {
      longest = std::max(longest, batch.lengths[sequence]);
      const i64 end = batch.query_starts[sequence + 1] * group;
      for (i64 kv_head = 0; kv_head < heads.kv; ++kv_head) {
        for (i64 row = batch.query_starts[sequence] * group; row < end; row += kRows) {
          tiles[tile_count++] = {sequence, kv_head, row, std::min<i64>(kRows, end - row)};
        }
      }
    }
    most_pages = ceil_div(longest, block_size) * ceil_div(block_size, kPageTokens) + 1;
    floats_per_worker = kRows * (most_pages * kPageTokens + 2 * value_floats(heads));
    pages = page_memory.reserve(most_pages * team_size);
    floats = float_memory.reserve(floats_per_worker * team_size);
  }

 private:
  Scratch<QueryTile> tile_memory;
  Scratch<Page> page_memory;
  Scratch<float> float_memory;
};

// Head norms, rotary and the cache write for one token.
inline void prepare_token(const AttentionArguments& args, i64 sequence, i64 token) {
  const i64 size = args.heads.size, position = position_of(args.batch, sequence, token);
  const i64 slot = position % args.cache.block_size % kPageTokens, padded = value_floats(args.heads);
  for (i64 head = 0; head < args.heads.query; ++head) {
    float* q = head_row(args.q, token, head);
    normalise_in_place(q, size, args.q_norm);
    rotate_in_place(q, size, args.q_rotation, token);
  }
  for (i64 head = 0; args.k.data && head < args.heads.kv; ++head) {
    float *k = head_row(args.k, token, head), *v = head_row(args.v, token, head);
    normalise_in_place(k, size, args.k_norm);
    normalise_in_place(v, size, args.v_norm);
    rotate_in_place(k, size, args.k_rotation, token);
    float* keys = find_page(args, sequence, head, position);
    for (i64 i = 0; i < size; ++i) keys[i * kPageTokens + slot] = k[i];
    float* values = keys + size * kPageTokens + slot * padded;
    std::memcpy(values, v, size * sizeof(float));
    std::fill(values + size, values + padded, 0.f);
  }
}

// A decode reads each page once, and pages lie too far apart for the CPU to foresee the next.
constexpr bool waits_on_memory(int rows) { return rows < kRows; }

// scores[page][row][16] from queries[head size][row]. It may read one page past `count`.
template <int Rows>
inline void score_pages(const float* queries, const Page* pages, i64 count, i64 size, float* scores) {
  constexpr int kVectors = kAccumulators / kRows;
  for (i64 first = 0; first < count * kPageVectors; first += kVectors) {
    const float *keys[kVectors], *next[kVectors];
    VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = pages[(first + v) / kPageVectors].keys + (first + v) % kPageVectors * kLanes;
      next[v] = pages[std::min(count, (first + v + kVectors) / kPageVectors)].keys;
    }
    Vec sums[Rows][kVectors] = {};
    for (i64 i = 0; i < size; ++i) {
      Vec key[kVectors];
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
        key[v] = load(keys[v] + i * kPageTokens);
        if (waits_on_memory(Rows) && v % kPageVectors == 0) __builtin_prefetch(next[v] + i * kPageTokens);
      }
      VLM_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec query = splat(queries[i * Rows + row]);
        VLM_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(query, key[v], sums[row][v]);
      }
    }
    VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = scores + (first + v) / kPageVectors * Rows * kPageTokens + (first + v) % kPageVectors * kLanes;
      VLM_UNROLL for (int row = 0; row < Rows; ++row) store(to + row * kPageTokens, sums[row][v]);
    }
  }
}

// Turns one row's scores into unnormalised weights for the positions [begin, end), and returns their sum.
inline float weigh_row(float* scores, i64 stride, const Page* pages, i64 count, i64 begin, i64 end) {
  Vec largest = splat(-INFINITY);
  for (i64 p = 0; p < count; ++p) {
    float* row = scores + p * stride;
    const i64 from = begin - pages[p].first, to = std::min(pages[p].count, end - pages[p].first);
    if (from > 0 || to < kPageTokens) {
      for (i64 i = 0; i < kPageTokens; ++i) row[i] = i >= from && i < to ? row[i] : -INFINITY;
    }
    for (int i = 0; i < kPageTokens; i += kLanes) largest = load(row + i) > largest ? load(row + i) : largest;
  }
  largest = splat(max_lanes(largest));
  Vec total{};
  for (i64 p = 0; p < count; ++p) {
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Vec weight = exponential(load(scores + p * stride + i) - largest);
      store(scores + p * stride + i, weight);
      total += weight;
    }
  }
  return sum_lanes(total);
}

// out[row][padded head size] from `column` on, as many vectors at a time as the registers hold.
template <int Rows, int Vectors = 4>
inline void mix_values(const float* weights, const Page* pages, i64 count, const Heads& heads, i64 column, float* out) {
  const i64 padded = value_floats(heads);
  if constexpr (Rows * Vectors <= kAccumulators) {
    for (; column + Vectors * kLanes <= padded; column += Vectors * kLanes) {
      Vec sums[Rows][Vectors] = {};
      for (i64 p = 0; p < count; ++p) {
        const float* values = pages[p].keys + heads.size * kPageTokens + column;
        const i64 ahead = pages[p + 1].keys - pages[p].keys;
        const float* weight = weights + p * Rows * kPageTokens;
        for (const float* end = weight + pages[p].count; weight < end; ++weight, values += padded) {
          Vec value[Vectors];
          VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
            value[v] = load(values + v * kLanes);
            if (waits_on_memory(Rows) && v % kPageVectors == 0) __builtin_prefetch(values + ahead + v * kLanes);
          }
          VLM_UNROLL for (int row = 0; row < Rows; ++row) {
            const Vec share = splat(weight[row * kPageTokens]);
            VLM_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(share, value[v], sums[row][v]);
          }
        }
      }
      VLM_UNROLL for (int row = 0; row < Rows; ++row) {
        VLM_UNROLL for (int v = 0; v < Vectors; ++v) store(out + row * padded + column + v * kLanes, sums[row][v]);
      }
    }
  }
  if constexpr (Vectors > 1) mix_values<Rows, Vectors / 2>(weights, pages, count, heads, column, out);
}

// Lists the pages that hold positions [begin, end), and repeats the last for score_pages.
inline i64 list_pages(const AttentionArguments& args, const QueryTile& tile, i64 begin, i64 end, Page* pages) {
  const i64 block_size = args.cache.block_size;
  i64 count = 0;
  for (i64 first = begin - begin % block_size % kPageTokens; first < end; first += pages[count++].count) {
    const i64 held = std::min({i64{kPageTokens}, block_size - first % block_size, end - first});
    pages[count] = {find_page(args, tile.sequence, tile.kv_head, first), first, held};
  }
  pages[count] = pages[count - 1];
  return count;
}

template <int Rows>
__attribute__((noinline)) void attend(const AttentionArguments& args, const QueryTile& tile, Page* pages,
                                      float* scratch) {
  const Heads& heads = args.heads;
  const i64 group = heads.query / heads.kv, padded = value_floats(heads);
  float *queries = scratch, *mixed = queries + kRows * padded, *scores = mixed + kRows * padded;
  i64 begin[Rows], end[Rows];
  float* out[Rows];
  const float* gates[Rows];
  for (int row = 0; row < Rows; ++row) {
    const i64 token = (tile.first_row + row) / group, head = tile.kv_head * group + (tile.first_row + row) % group;
    end[row] = args.causal ? position_of(args.batch, tile.sequence, token) + 1 : args.batch.lengths[tile.sequence];
    begin[row] = args.window ? std::max<i64>(0, end[row] - args.window) : 0;
    if (args.ends) end[row] = args.ends[token];
    gates[row] = args.gate.data ? head_row(args.gate, token, head) : nullptr;
    out[row] = args.out + (token * heads.query + head) * heads.size;
    const float* q = head_row(args.q, token, head);
    for (i64 i = 0; i < heads.size; ++i) queries[i * Rows + row] = q[i] * float(heads.scale);
  }
  const i64 count = list_pages(args, tile, begin[0], end[Rows - 1], pages);
  score_pages<Rows>(queries, pages, count, heads.size, scores);
  float totals[Rows];
  for (int row = 0; row < Rows; ++row) {
    totals[row] = weigh_row(scores + row * kPageTokens, Rows * kPageTokens, pages, count, begin[row], end[row]);
  }
  mix_values<Rows>(scores, pages, count, heads, 0, mixed);
  for (int row = 0; row < Rows; ++row) {
    for (i64 i = 0; i < heads.size; ++i) out[row][i] = mixed[row * padded + i] / totals[row];
    for (i64 i = 0, left = heads.size; gates[row] && left > 0; i += kLanes, left -= kLanes) {
      store_some(out[row] + i, load_some(out[row] + i, left) * sigmoid(load_some(gates[row] + i, left)), left);
    }
  }
}

inline void run_attention(Worker& worker, const AttentionArguments& args, const AttentionPlan& plan) {
  const i64 *starts = args.batch.query_starts, tokens = starts[args.batch.sequences];
  // All keys are written before any is read: a sequence may read a shared prefix that this very step computes.
  const i64 runs = std::min<i64>(tokens, 2 * worker.team_size);
  worker.share(runs, [&](i64 run) {
    for (i64 token = run * tokens / runs, sequence = 0; token < (run + 1) * tokens / runs; ++token) {
      while (starts[sequence + 1] <= token) ++sequence;
      prepare_token(args, sequence, token);
    }
  });
  Page* pages = plan.pages + worker.id * plan.most_pages;
  float* scratch = plan.floats + worker.id * plan.floats_per_worker;
  worker.share(plan.tile_count, [&](i64 item) {
    const QueryTile& tile = plan.tiles[item];
    with_rows(tile.rows, [&](auto rows) { attend<decltype(rows)::value>(args, tile, pages, scratch); });
  });
}
