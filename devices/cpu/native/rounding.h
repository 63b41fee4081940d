// Rounding for integer arithmetic: rows as they are multiplied, and weights as they load.
//
// A run of 32 or 64 values shares a scale. A Hadamard rotation first spreads its outliers over the run; both sides are
// rotated, so their product stays the same.
//
// AVX2 multiplies bytes quickly only if it may also add them up in 16 bits. Each output then has two sums, one for the
// first two of every four inputs and one for the others. The scales keep the norm of each such half of a run within
// 181 on both sides, so no sum can pass 181 * 181 < 2^15. Every CPU rounds in this way, and gets the same integers.
//
// A panel comes in groups, whose headers are those of quantised.h. Rows of 32 words follow, a word for each column. It
// holds the codes of four inputs plus 128, or in its low and then its high nibbles those of eight inputs plus 8. In 6
// bits the codes are plus 32, and the top two bits of three rows' bytes make a fourth row.

constexpr float kNormLimit = 181;
constexpr float kSmallestScale = 0x1p-60f;  // the product of two is still a normal number
constexpr int kCodeRowBytes = 4 * kPanelColumns;

constexpr int code_bias(Format format) { return 1 << (code_bits(format) - 1); }

// The most that rounding adds to the norm of half a run.
constexpr float rounding_norm(int run) { return run == 64 ? 2.85f : 2.02f; }

// One run of one row. A tile is [run][kRows] of these.
template <int Run>
struct RoundedRun {
  std::int8_t codes[Run];
  float scale;
  std::int32_t total;
  std::uint32_t narrow_start;  // the two 16-bit sums that cancel the weights' bias
  float scaled_total;
};

inline i64 rounded_tile_bytes(i64 inputs, i64 run) { return ceil_div(inputs, run) * kRows * (run + 16); }

template <class Body>
inline void with_run(i64 run, Body body) {
  run == 64 ? body(std::integral_constant<int, 64>()) : body(std::integral_constant<int, 32>());
}

template <int Stride, std::size_t... Lane>
inline Vec butterflies(Vec value, std::index_sequence<Lane...> lanes) {
  value = multiply_add(value, Vec{(Lane & Stride ? -1.f : 1.f)...}, swapped<Stride>(value));
  if constexpr (2 * Stride < kLanes) value = butterflies<2 * Stride>(value, lanes);
  return value;
}

template <int Run>
struct RunValues {
  static constexpr int kVectors = Run / kLanes;
  Vec vectors[kVectors];

  __attribute__((always_inline)) explicit RunValues(const float* from) {
    VLM_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load(from + v * kLanes);
  }

  // Done twice, it multiplies the values by Run. The weights' scales make up for that.
  __attribute__((always_inline)) void rotate() {
    VLM_UNROLL for (Vec& vector : vectors) vector = butterflies<1>(vector, std::make_index_sequence<kLanes>());
    VLM_UNROLL for (int stride = 1; stride < kVectors; stride *= 2) {
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v & stride) continue;
        const Vec first = vectors[v], second = vectors[v + stride];
        vectors[v] = first + second, vectors[v + stride] = first - second;
      }
    }
  }

  // The smallest scale that keeps the codes within their limits. A row's neighbours must also add up to no more than
  // 128, since AVX2 saturates the sum of their products with two unsigned weights. A NaN gives a NaN.
  __attribute__((always_inline)) float scale(float norm_limit, bool is_row) const {
    Vec peak{}, squares{};
    VLM_UNROLL for (const Vec& vector : vectors) {
      peak = larger(peak, magnitude(vector));
      if (is_row) peak = larger(peak, magnitude(vector + swapped<1>(vector)));
      squares = multiply_add(vector, vector, squares);
    }
    squares = summed<2>(squares);
    const float by_norm = std::sqrt(std::max(squares[0], squares[2])) / (norm_limit - rounding_norm(Run));
    return std::max(std::max(by_norm, max_lanes(peak) * (1 / 127.f)), kSmallestScale) + 0 * squares[2];
  }

  // Returns the sums of the codes, lane by lane.
  __attribute__((always_inline)) Vec write_codes(float scale, void* to) const {
    Vec totals{};
    VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec shifted = multiply_add(vectors[v], splat(1 / scale), splat(kRounder));
      store_low_bytes(static_cast<char*>(to) + v * kLanes, Bits(shifted));
      totals += shifted - kRounder;
    }
    return totals;
  }
};

template <int Run>
inline void round_run(const float* values, const Matrix& matrix, RoundedRun<Run>& to) {
  RunValues<Run> run(values);
  if (matrix.is_rotated) run.rotate();
  const float scale = run.scale(matrix.input_limit, true);
  const Signed totals = __builtin_convertvector(summed<2>(run.write_codes(scale, to.codes)), Signed);
  const std::uint32_t first = totals[0], second = totals[2], bias = -code_bias(matrix.format);
  to.scale = scale, to.total = first + second, to.scaled_total = scale * to.total;
  to.narrow_start = (first * bias & 0xffff) | second * bias << 16;
}

// Rounds the chunk of a row that starts at input `start` into its place in a tile.
inline void round_chunk(const float* values, const Matrix& matrix, i64 start, int row, void* tile) {
  if (matrix.narrows_rows) {
    return Numbers<kBfloat16>::write(values, kChunk, static_cast<Half*>(tile) + start * kRows + row * kChunk);
  }
  with_run(matrix.run, [&](auto run) {
    for (i64 i = 0; i < kChunk && start + i < matrix.inputs; i += run) {
      round_run<run>(values + i, matrix, static_cast<RoundedRun<run>*>(tile)[(start + i) / run * kRows + row]);
    }
  });
}

inline Half bfloat16_above(float value) {
  return value == value ? (Bits(splat(value))[0] + 0xffff) >> 16 : 0x7fc0;
}

// One column's run, into a group of 8-bit codes.
template <int Run>
inline void round_to_8_bits(const float* values, int column, char* group) {
  RunValues<Run> run(values);
  run.rotate();
  const Half scale = bfloat16_above(run.scale(kNormLimit, false) / Run);
  std::uint32_t words[Run / 4];
  run.write_codes(widen(scale) * Run, words);
  reinterpret_cast<Half*>(group)[slot_of(column)] = scale;
  auto* to = reinterpret_cast<std::uint32_t*>(group + panel_row_bytes(kBfloat16)) + column;
  for (int word = 0; word < Run / 4; ++word) to[word * kPanelColumns] = words[word] ^ 0x80808080u;
}

inline Vec nibbles_of(Vec values, float scale, float zero) {
  const Vec codes = multiply_add(values, splat(1 / scale), splat(zero)) + kRounder - kRounder;
  return -larger(-larger(codes, splat(-8)), splat(-7));
}

// One column's run, into a group of 4-bit codes. It tries grids that clip either end by various amounts, fits the
// scale and the offset of each to its codes by least squares, and keeps the best.
inline void round_to_4_bits(const float* values, int column, char* group) {
  constexpr int kRun = 32;
  RunValues<kRun> run(values);
  run.rotate();
  Vec high = run.vectors[0], low = -high, total{};
  for (const Vec& vector : run.vectors) high = larger(high, vector), low = larger(low, -vector), total += vector;
  const float mean = sum_lanes(total) / kRun, lowest = -max_lanes(low) - mean, range = max_lanes(high) - mean - lowest;
  for (Vec& vector : run.vectors) vector -= mean;
  float best_gain = 0, scale = std::max(range / 15, kSmallestScale), zero = 0;
  for (const float below : {-0.2f, 0.05f, 0.3f, 0.55f, 0.9f}) {
    for (const float above : {-0.2f, 0.05f, 0.3f, 0.55f, 0.9f}) {
      const float step = std::max(range / (15 + below + above), kSmallestScale);
      Vec sums{}, squares{}, products{};
      VLM_UNROLL for (const Vec& vector : run.vectors) {
        const Vec codes = nibbles_of(vector, step, -lowest / step - below - 8);
        sums += codes, squares = multiply_add(codes, codes, squares), products = multiply_add(codes, vector, products);
      }
      const float centre = sum_lanes(sums) / kRun, product = sum_lanes(products);
      const float slope = product / (sum_lanes(squares) - centre * centre * kRun);
      if (slope * product > best_gain) best_gain = slope * product, scale = slope, zero = centre;
    }
  }
  // Equal values have no range, and their offset must still be a modest number of steps.
  const Half stored_scale = to_bfloat16(splat(std::max(scale, std::abs(mean) / 64) / kRun + 0 * mean))[0];
  scale = widen(stored_scale) * kRun;
  const Half stored_zero = to_bfloat16(splat(zero - mean / scale))[0];
  std::uint32_t words[kRun / 4];
  for (int v = 0; v < run.kVectors; ++v) {
    const Vec codes = nibbles_of(run.vectors[v] + mean, scale, widen(stored_zero));
    store_low_bytes(words + v * kLanes / 4, Bits(codes + (kRounder + 8)));
  }
  reinterpret_cast<Half*>(group)[slot_of(column)] = stored_scale;
  reinterpret_cast<Half*>(group)[kPanelColumns + slot_of(column)] = stored_zero;
  auto* to = reinterpret_cast<std::uint32_t*>(group + 2 * panel_row_bytes(kBfloat16)) + column;
  for (int word = 0; word < kRun / 8; ++word) to[word * kPanelColumns] = words[2 * word] | words[2 * word + 1] << 4;
}

// Rounds one output's weights into its panel. Each run is a group.
template <Format F>
inline void round_column(const typename Numbers<F>::Element* weights, const Matrix& matrix, int column, char* group) {
  const i64 bytes = group_bytes(matrix);
  with_run(matrix.run, [&](auto run) {
    for (i64 start = 0; start < matrix.inputs; start += run, group += bytes) {
      typename Numbers<F>::Element padded[run];
      const auto* from = weights + start;
      if (matrix.inputs - start < run) {
        std::fill(std::copy(from, weights + matrix.inputs, padded), padded + run, 0);
        from = padded;
      }
      alignas(64) float values[run];
      for (int i = 0; i < run; i += kLanes) store(values + i, Numbers<F>::read(from + i));
      if (matrix.format == kInteger4) {
        round_to_4_bits(values, column, group);
      } else {
        round_to_8_bits<run>(values, column, group);
      }
    }
  });
}

// The inverse, for rotated 8-bit codes.
inline void read_rounded_column(const char* group, const Matrix& matrix, int column, float* to) {
  with_run(matrix.run, [&](auto run) {
    for (i64 start = 0; start < matrix.inputs; start += run, group += group_bytes(matrix)) {
      const auto* codes = reinterpret_cast<const std::uint8_t*>(group + header_bytes(matrix)) + 4 * column;
      const float scale = widen(reinterpret_cast<const Half*>(group)[slot_of(column)]);
      alignas(64) float values[run];
      for (int i = 0; i < run; ++i) values[i] = (codes[i / 4 * kCodeRowBytes + i % 4] - 128) * scale;
      RunValues<run> rotated(values);
      rotated.rotate();
      std::memcpy(to + start, rotated.vectors, std::min<i64>(run, matrix.inputs - start) * sizeof(float));
    }
  });
}

const Dot& best_dot();
const Dot* bfloat16_dot();
