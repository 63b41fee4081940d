// A tile of rows times a panel of floating-point weights.
//
// Each output is one chain of multiply-adds in input order, whatever tile it falls in. So a row's result does not
// depend on the other rows, nor on the number of threads.

constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kChunk = 64;  // a tile of rows is copied as [chunk][kRows][kChunk], which has fixed offsets
constexpr int kWordRowBytes = 4 * kHalfPanel;
constexpr int kPrefetchBytes = 3072;

constexpr int panel_row_bytes(Format format) { return kPanelColumns * (format == kFloat32 ? 4 : 2); }
inline i64 panel_outputs(const Matrix& matrix) { return matrix.gated ? kHalfPanel : kPanelColumns; }
inline i64 panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, panel_outputs(matrix)); }

inline void pack_row(const float* __restrict x, i64 inputs, const Norm& norm, float boost, float* __restrict to) {
  const float centre = norm.bias ? mean_of(x, inputs) : 0;
  const float scale = norm.weight ? inverse_rms(x, inputs, norm.eps, centre) : 1;
  for (i64 start = 0; start < inputs; start += kChunk, to += kRows * kChunk) {
    const i64 count = std::min<i64>(kChunk, inputs - start);
    if (norm.bias) {
      for (i64 i = 0; i < count; ++i) {
        to[i] = ((x[start + i] - centre) * scale * norm.weight[start + i] + norm.bias[start + i]) * boost;
      }
    } else if (norm.weight) {
      for (i64 i = 0; i < count; ++i) to[i] = x[start + i] * scale * norm.weight[start + i] * boost;
    } else {
      for (i64 i = 0; i < count; ++i) to[i] = x[start + i] * boost;
    }
    for (i64 i = count; i < kChunk; ++i) to[i] = 0;  // coded panels are read in whole groups
  }
}

// The same, for a matrix that takes its inputs in an order of its own.
inline void pack_reordered(const float* x, const Matrix& matrix, const Norm& norm, float* to) {
  const float centre = norm.bias ? mean_of(x, matrix.width) : 0;
  const float scale = norm.weight ? inverse_rms(x, matrix.width, norm.eps, centre) : 1;
  for (i64 input = 0; input < round_up(matrix.inputs, kChunk); ++input) {
    const i64 i = input < matrix.inputs ? matrix.order[input] : matrix.width;
    float value = 0;
    if (i < matrix.width) value = norm.weight ? (x[i] - centre) * scale * norm.weight[i] : x[i];
    if (i < matrix.width && norm.bias) value += norm.bias[i];
    to[input / kChunk * kRows * kChunk + input % kChunk] = value;
  }
}

// Columns [lane, lane + kLanes) of both halves of one panel row.
template <Format F>
inline void load_weights(const char* row, int lane, Vec& low, Vec& high) {
  if constexpr (F == kBfloat16) {
    const Bits pairs = Bits(load(row + 4 * lane));
    low = Vec(pairs << 16);
    high = Vec(pairs & 0xffff0000u);
  } else if constexpr (F == kFloat16) {
    low = load_float16(row + 2 * lane);
    high = load_float16(row + 2 * (kHalfPanel + lane));
  } else {
    low = load(row + 4 * lane);
    high = load(row + 4 * (kHalfPanel + lane));
  }
}

// How many vectors of each half panel fit in the registers beside `rows` rows.
constexpr int vectors_per_pass(int rows) {
  int vectors = kHalfPanel / kLanes;
  while (2 * vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

// One pass's sums, for both halves of a panel. Everything inlines, so they stay in registers.
template <int Rows, int Vectors>
struct TileSums {
  Vec low[Rows][Vectors] = {}, high[Rows][Vectors] = {};

  // `x` is one input of the first row.
  __attribute__((always_inline)) void add(const float* x, const Vec* low_weights, const Vec* high_weights) {
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec input = splat(x[row * kChunk]);
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        low[row][v] = multiply_add(input, low_weights[v], low[row][v]);
        high[row][v] = multiply_add(input, high_weights[v], high[row][v]);
      }
    }
  }

  __attribute__((always_inline)) void write(float* to) const {
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + row * kPanelColumns + v * kLanes, low[row][v]);
        store(to + row * kPanelColumns + kHalfPanel + v * kLanes, high[row][v]);
      }
    }
  }
};

template <int Rows, Format F>
__attribute__((noinline)) void multiply_tile(const float* tile, const char* panel, i64 inputs, float* sums) {
  constexpr int kVectors = vectors_per_pass(Rows);
  for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
    TileSums<Rows, kVectors> pass;
    const char* weights = panel;
    const float* chunk = tile;
    for (i64 left = inputs; left > 0; left -= kChunk, chunk += kRows * kChunk) {
      const float* end = chunk + std::min<i64>(kChunk, left);
      for (const float* x = chunk; x < end; ++x, weights += panel_row_bytes(F)) {
        __builtin_prefetch(weights + kPrefetchBytes);
        Vec low_weights[kVectors], high_weights[kVectors];
        VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
          load_weights<F>(weights, lane + v * kLanes, low_weights[v], high_weights[v]);
        }
        pass.add(x, low_weights, high_weights);
      }
    }
    pass.write(sums + lane);
  }
}
