// The paged cache's layout, and the three steps of attention on a list of its pages.

constexpr int kPageVectors = kPageTokens / kLanes;

struct Page {
  const void* keys;
  i64 first, count;  // the positions it holds
};

inline i64 value_floats(const Heads& heads) { return round_up(heads.size, kPageTokens); }

template <>
struct Numbers<kInt8> {
  using Element = std::int8_t;

  static Vec read(const Element* from) { return load_int8(from); }

  // Returns the codes' scale, which is a NaN if any value is.
  static float write(const float* from, i64 count, Element* to, i64 stride = 1) {
    float peak = kSmallestScale;
    for (i64 i = 0; i < count; ++i) peak = std::max(peak, std::abs(from[i])) + 0 * from[i];
    for (i64 i = 0; i < count; ++i) to[i * stride] = Bits(splat(from[i] * (127 / peak) + kRounder))[0];
    return peak / 127;
  }
};

template <class Body>
inline void with_cache_format(Format format, Body body) {
  format == kInt8 ? body(std::integral_constant<Format, kInt8>()) : with_format(format, body);
}

inline i64 page_elements(const Heads& heads) { return kPageTokens * (heads.size + value_floats(heads)); }

// Those of an 8-bit page's keys, then those of its values.
inline float* page_scales(const void* page, const Heads& heads) {
  return const_cast<float*>(static_cast<const float*>(page)) + page_elements(heads) / 4;
}

// A few of a key's channels are far larger than the rest. Rotating it and the queries alike spreads them out.
inline void spread_outliers(float* x, i64 size) {
  for (; size >= 32; size -= 32, x += 32) {
    RunValues<32> run(x);
    run.rotate();
    for (int v = 0; v < run.kVectors; ++v) store(x + v * kLanes, run.vectors[v] * 0.17677670f);
  }
}

inline float* find_page(const AttentionArguments& args, i64 sequence, i64 kv_head, i64 position) {
  const Cache& cache = args.cache;
  const i64 block = args.batch.blocks[args.batch.table_starts[sequence] + position / cache.block_size];
  const i64 page = kv_head * ceil_div(cache.block_size, kPageTokens) + position % cache.block_size / kPageTokens;
  const i64 elements = page_elements(args.heads);
  const i64 floats = cache.format == kInt8 ? elements / 4 + 2 * kPageTokens : elements / (cache.format == kFloat32 ? 1 : 2);
  return cache.data + block * cache.block_stride + page * floats;
}

inline void write_token(const AttentionArguments& args, float* page, i64 position, const float* k, const float* v) {
  const i64 size = args.heads.size, slot = position % args.cache.block_size % kPageTokens;
  with_cache_format(args.cache.format, [&](auto format) {
    auto* keys = reinterpret_cast<typename Numbers<format>::Element*>(page);
    auto* values = keys + size * kPageTokens + slot * value_floats(args.heads);
    if constexpr (format == kInt8) {
      float* scales = page_scales(page, args.heads) + slot;
      scales[0] = Numbers<format>::write(k, size, keys + slot, kPageTokens);
      scales[kPageTokens] = Numbers<format>::write(v, size, values);
    } else {
      Numbers<format>::write(k, size, keys + slot, kPageTokens);
      Numbers<format>::write(v, size, values);
    }
    std::fill(values + size, values + value_floats(args.heads), 0);
  });
}

// Lists the pages of the positions [begin, end), and after them the last one again.
inline i64 list_pages(const AttentionArguments& args, i64 sequence, i64 kv_head, i64 begin, i64 end, Page* pages) {
  const i64 block_size = args.cache.block_size;
  i64 count = 0;
  for (i64 first = begin - begin % block_size % kPageTokens; first < end; first += pages[count++].count) {
    const i64 held = std::min({i64{kPageTokens}, block_size - first % block_size, end - first});
    pages[count] = {find_page(args, sequence, kv_head, first), first, held};
  }
  pages[count] = pages[count - 1];
  return count;
}

// scores[page][row][16] from queries[head size][row]. It may read one page past `count`.
// Pages lie too far apart for the CPU to foresee the next, so both products fetch it themselves.
template <int Rows, Format F>
inline void score_pages(const float* queries, const Page* pages, i64 count, const Heads& heads, float* scores) {
  using Element = typename Numbers<F>::Element;
  constexpr int kVectors = kAccumulators / kRows;
  for (i64 first = 0; first < count * kPageVectors; first += kVectors) {
    const Element *keys[kVectors], *next[kVectors];
    VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = static_cast<const Element*>(pages[(first + v) / kPageVectors].keys) + (first + v) % kPageVectors * kLanes;
      next[v] = static_cast<const Element*>(pages[std::min(count, (first + v + kVectors) / kPageVectors)].keys);
    }
    if (F == kInt8) {
      const float* scales = page_scales(pages[first / kPageVectors].keys, heads);
      __builtin_prefetch(scales), __builtin_prefetch(scales + kPageTokens);
    }
    Vec sums[Rows][kVectors] = {};
    for (i64 i = 0; i < heads.size; ++i) {
      Vec key[kVectors];
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
        key[v] = Numbers<F>::read(keys[v] + i * kPageTokens);
        if (v % kPageVectors == 0) __builtin_prefetch(next[v] + i * kPageTokens);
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

// Multiplies scores by the keys' scales, from `first` 0, or weights by the values', from kPageTokens.
inline void apply_scales(float* scores, int rows, const Page* pages, i64 count, const Heads& heads, int first) {
  for (i64 p = 0; p < count; ++p) {
    const float* scales = page_scales(pages[p].keys, heads) + first;
    for (int row = 0; row < rows; ++row, scores += kPageTokens) {
      for (int i = 0; i < kPageTokens; i += kLanes) store(scores + i, load(scores + i) * load(scales + i));
    }
  }
}

// Turns one row's scores into weights for the positions [begin, end), of which the largest is 1. Returns their sum.
inline float weigh_row(float* scores, i64 stride, const Page* pages, i64 count, i64 begin, i64 end, float& peak) {
  Vec largest = splat(-INFINITY);
  for (i64 p = 0; p < count; ++p) {
    float* row = scores + p * stride;
    const i64 from = begin - pages[p].first, to = std::min(pages[p].count, end - pages[p].first);
    if (from > 0 || to < kPageTokens) {
      for (i64 i = 0; i < kPageTokens; ++i) row[i] = i >= from && i < to ? row[i] : -INFINITY;
    }
    for (int i = 0; i < kPageTokens; i += kLanes) largest = larger(load(row + i), largest);
  }
  largest = splat(peak = max_lanes(largest));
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
template <int Rows, Format F, int Vectors = 4>
inline void mix_values(const float* weights, const Page* pages, i64 count, const Heads& heads, i64 column, float* out) {
  using Element = typename Numbers<F>::Element;
  const i64 padded = value_floats(heads);
  if constexpr (Rows * Vectors <= kAccumulators) {
    for (; column + Vectors * kLanes <= padded; column += Vectors * kLanes) {
      Vec sums[Rows][Vectors] = {};
      for (i64 p = 0; p < count; ++p) {
        const Element* keys = static_cast<const Element*>(pages[p].keys);
        const Element* values = keys + heads.size * kPageTokens + column;
        const i64 ahead = static_cast<const Element*>(pages[p + 1].keys) - keys;
        const float* weight = weights + p * Rows * kPageTokens;
        for (const float* end = weight + pages[p].count; weight < end; ++weight, values += padded) {
          Vec value[Vectors];
          VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
            value[v] = Numbers<F>::read(values + v * kLanes);
            if (v % kPageVectors == 0) __builtin_prefetch(values + ahead + v * kLanes);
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
  if constexpr (Vectors > 1) mix_values<Rows, F, Vectors / 2>(weights, pages, count, heads, column, out);
}
