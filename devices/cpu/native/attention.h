// Attention over the paged cache, for prompts, decodes and vision towers alike.
//
// A query block is up to 48 queries that share one KV head. It takes the context in segments, which start at fixed
// positions: a segment's keys are read from memory once for the whole block, and threads can share a long context.
// Masked keys add exactly zero, and the segments' results are folded in order, whoever computed them. So a query's
// result does not depend on the chunk or the batch that it came in, nor on the number of threads.

constexpr i64 kSegmentTokens = 256, kBlockRows = 48;

struct QueryBlock {
  i64 sequence, kv_head, first_row, rows;  // a row is (token, query head of the group)
};

// A row's attention to some of its keys: the weighted sum of their values, then these two numbers.
struct Partial {
  float* mixed;
  float &peak, &total;  // the largest score, and the sum of the weights. With no keys, that is 0

  static i64 floats(const Heads& heads) { return value_floats(heads) + kLanes; }

  Partial(float* memory, i64 row, const Heads& heads)
      : mixed(memory + row * floats(heads)), peak(mixed[value_floats(heads)]), total(mixed[value_floats(heads) + 1]) {}

  void fold(const float* other, float other_peak, float other_total, i64 padded) {
    if (other_total == 0) return;
    if (total == 0) {
      std::copy_n(other, padded, mixed);
      peak = other_peak, total = other_total;
      return;
    }
    const float largest = std::max(peak, other_peak);
    const Vec own_share = exponential(splat(peak - largest)), share = exponential(splat(other_peak - largest));
    for (i64 i = 0; i < padded; i += kLanes) store(mixed + i, load(mixed + i) * own_share + load(other + i) * share);
    peak = largest, total = total * own_share[0] + other_total * share[0];
  }
};

inline float* head_row(const HeadRows& rows, i64 token, i64 head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

inline i64 position_of(const Batch& batch, i64 sequence, i64 token) {
  return batch.lengths[sequence] - (batch.query_starts[sequence + 1] - token);
}

// The work of one call, listed once and used by every layer that has these heads.
struct AttentionPlan {
  QueryBlock* blocks;
  i64 block_count, block_rows, most_pages, floats_per_worker;
  i64 shares;  // of each block's context: 1, or the most segments that any has
  Page* pages;
  float *floats, *partials;

  void fill(const Batch& batch, const Heads& heads, i64 block_size, int team_size) {
    const i64 group = heads.query / heads.kv, all_rows = batch.query_starts[batch.sequences] * group;
    const i64 even_rows = round_up(std::max(group, all_rows * heads.kv / (8 * team_size)), kRows);
    const i64 most_rows = std::min(kBlockRows, even_rows);
    blocks = block_memory.reserve((all_rows / most_rows + batch.sequences) * heads.kv);
    block_count = block_rows = 0;
    i64 longest = 0;
    for (i64 sequence = 0; sequence < batch.sequences; ++sequence) {
      longest = std::max(longest, batch.lengths[sequence]);
      const i64 end = batch.query_starts[sequence + 1] * group;
      for (i64 kv_head = 0; kv_head < heads.kv; ++kv_head) {
        for (i64 row = batch.query_starts[sequence] * group; row < end; row += most_rows) {
          blocks[block_count] = {sequence, kv_head, row, std::min(most_rows, end - row)};
          block_rows = std::max(block_rows, blocks[block_count++].rows);
        }
      }
    }
    shares = team_size > 1 && block_count < 4 * team_size ? ceil_div(longest, kSegmentTokens) : 1;
    most_pages = (kSegmentTokens / block_size + 2) * ceil_div(std::min(block_size, kSegmentTokens), kPageTokens) + 2;
    floats_per_worker = kRows * (most_pages * kPageTokens + value_floats(heads)) + 2 * kBlockRows * Partial::floats(heads);
    pages = page_memory.reserve(most_pages * team_size);
    floats = float_memory.reserve(floats_per_worker * team_size);
    partials = shares > 1 ? partial_memory.reserve(block_count * shares * block_rows * Partial::floats(heads)) : nullptr;
  }

 private:
  Scratch<QueryBlock> block_memory;
  Scratch<Page> page_memory;
  Scratch<float> float_memory, partial_memory;
};

// Head norms, rotary and the cache write for one token.
inline void prepare_token(const AttentionArguments& args, i64 sequence, i64 token) {
  const i64 size = args.heads.size, position = position_of(args.batch, sequence, token);
  for (i64 head = 0; head < args.heads.query; ++head) {
    float* q = head_row(args.q, token, head);
    normalise_in_place(q, size, args.q_norm);
    rotate_in_place(q, size, args.q_rotation, token);
    if (args.cache.format == kInt8) spread_outliers(q, size);
  }
  for (i64 head = 0; args.k.data && head < args.heads.kv; ++head) {
    float *k = head_row(args.k, token, head), *v = head_row(args.v, token, head);
    normalise_in_place(k, size, args.k_norm);
    normalise_in_place(v, size, args.v_norm);
    rotate_in_place(k, size, args.k_rotation, token);
    if (args.cache.format == kInt8) spread_outliers(k, size);
    write_token(args, find_page(args, sequence, head, position), position, k, v);
  }
}

// One query block, in one worker's memory.
class BlockAttention {
 public:
  BlockAttention(const AttentionArguments& args, const AttentionPlan& plan, i64 block, int worker)
      : args_(args), heads_(args.heads), block_(plan.blocks[block]), pages_(plan.pages + worker * plan.most_pages) {
    own_partials = plan.floats + worker * plan.floats_per_worker;
    queries_ = own_partials + kBlockRows * Partial::floats(heads_);
    mixed_ = queries_ + kBlockRows * Partial::floats(heads_), scores_ = mixed_ + kRows * value_floats(heads_);
  }

  // Attends to the positions [from, to), which start with a segment.
  void attend(i64 from, i64 to, float* partials) {
    i64 begin = to, end = from;
    for (i64 row = 0; row < block_.rows; ++row) {
      const i64 token = token_of(row), rows = std::min<i64>(kRows, block_.rows - row / kRows * kRows);
      ends_[row] = args_.causal ? position_of(args_.batch, block_.sequence, token) + 1 : args_.batch.lengths[block_.sequence];
      begins_[row] = args_.window ? std::max<i64>(0, ends_[row] - args_.window) : 0;
      if (args_.ends) ends_[row] = args_.ends[token];
      begin = std::min(begin, begins_[row]), end = std::max(end, ends_[row]);
      const float* q = head_row(args_.q, token, head_of(row));
      float* query = queries_ + row / kRows * kRows * heads_.size + row % kRows;
      for (i64 i = 0; i < heads_.size; ++i) query[i * rows] = q[i] * float(heads_.scale);
      Partial(partials, row, heads_).total = 0;
    }
    for (begin = std::max(begin, from), end = std::min(end, to); begin < end;) {
      const i64 stop = std::min(end, round_up(begin + 1, kSegmentTokens));
      const i64 count = list_pages(args_, block_.sequence, block_.kv_head, begin, stop, pages_);
      for (i64 row = 0; row < block_.rows; row += kRows) {
        with_rows(std::min<i64>(kRows, block_.rows - row), [&](auto rows) {
          with_cache_format(args_.cache.format, [&](auto format) {
            attend_tile<decltype(rows)::value, decltype(format)::value>(row, begin, stop, count, partials);
          });
        });
      }
      begin = stop;
    }
  }

  // Folds the results of so many shares of the context, and writes the output.
  void finish(float* partials, i64 shares, i64 rows_per_share) {
    for (i64 row = 0; row < block_.rows; ++row) {
      Partial whole(partials, row, heads_);
      for (i64 share = 1; share < shares; ++share) {
        const Partial part(partials, share * rows_per_share + row, heads_);
        whole.fold(part.mixed, part.peak, part.total, value_floats(heads_));
      }
      float* out = args_.out + (token_of(row) * heads_.query + head_of(row)) * heads_.size;
      const float* gate = args_.gate.data ? head_row(args_.gate, token_of(row), head_of(row)) : nullptr;
      for (i64 i = 0, left = heads_.size; left > 0; i += kLanes, left -= kLanes) {
        const Vec value = load(whole.mixed + i) / whole.total;
        store_some(out + i, gate ? value * sigmoid(load_some(gate + i, left)) : value, left);
      }
    }
  }

  float* own_partials;

 private:
  i64 group() const { return heads_.query / heads_.kv; }
  i64 token_of(i64 row) const { return (block_.first_row + row) / group(); }
  i64 head_of(i64 row) const { return block_.kv_head * group() + (block_.first_row + row) % group(); }

  template <int Rows, Format F>
  __attribute__((noinline)) void attend_tile(i64 first_row, i64 begin, i64 stop, i64 count, float* partials) {
    const i64 *begins = begins_ + first_row, *ends = ends_ + first_row, padded = value_floats(heads_);
    for (const i64 end = *std::max_element(ends, ends + Rows); count && pages_[count - 1].first >= end;) --count;
    score_pages<Rows, F>(queries_ + first_row * heads_.size, pages_, count, heads_, scores_);
    if (F == kInt8) apply_scales(scores_, Rows, pages_, count, heads_, 0);
    float peaks[Rows] = {}, totals[Rows] = {};
    for (int row = 0; row < Rows; ++row) {
      const i64 from = std::max(begin, begins[row]), to = std::min(stop, ends[row]);
      if (from >= to) continue;
      totals[row] = weigh_row(scores_ + row * kPageTokens, Rows * kPageTokens, pages_, count, from, to, peaks[row]);
    }
    if (F == kInt8) apply_scales(scores_, Rows, pages_, count, heads_, kPageTokens);
    mix_values<Rows, F>(scores_, pages_, count, heads_, 0, mixed_);
    for (int row = 0; row < Rows; ++row) {
      Partial(partials, first_row + row, heads_).fold(mixed_ + row * padded, peaks[row], totals[row], padded);
    }
  }

  const AttentionArguments& args_;
  const Heads& heads_;
  const QueryBlock& block_;
  Page* pages_;
  float *queries_, *mixed_, *scores_;
  i64 begins_[kBlockRows], ends_[kBlockRows];
};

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
  if (plan.shares == 1) {
    return worker.share(plan.block_count, [&](i64 block) {
      BlockAttention attention(args, plan, block, worker.id);
      attention.attend(0, args.batch.lengths[plan.blocks[block].sequence], attention.own_partials);
      attention.finish(attention.own_partials, 1, 0);
    });
  }
  const i64 floats = plan.block_rows * Partial::floats(args.heads);
  worker.share(plan.block_count * plan.shares, [&](i64 item) {
    const i64 from = item % plan.shares * kSegmentTokens;
    BlockAttention(args, plan, item / plan.shares, worker.id).attend(from, from + kSegmentTokens, plan.partials + item * floats);
  });
  worker.share(plan.block_count, [&](i64 block) {
    BlockAttention(args, plan, block, worker.id).finish(plan.partials + block * plan.shares * floats, plan.shares, plan.block_rows);
  });
}
