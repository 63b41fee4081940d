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
inline int slot_of(int column) { return column % kHalfPanel * 2 + column / kHalfPanel; }  // in a bfloat16 row

// The row of the stored weights that a panel's column holds, or -1 for padding.
inline i64 stored_row(const Matrix& matrix, i64 panel, int column) {
  const i64 output = panel * panel_outputs(matrix) + column % panel_outputs(matrix);
  return output < matrix.outputs ? output + column / panel_outputs(matrix) * matrix.outputs : -1;
}

// Calls put(first input, values) for each chunk of one normed row of x, in the order that the matrix takes them.
template <class Put>
inline void read_chunks(const LinearArguments& args, i64 row, Put put) {
  const Matrix& matrix = args.matrix;
  const Norm& norm = args.norm;
  const i64 width = matrix.order ? matrix.width : matrix.inputs;
  const float* x = args.x + row * width;
  const float centre = norm.bias ? mean_of(x, width) : 0;
  const float scale = norm.weight ? inverse_rms(x, width, norm.eps, centre) : 1;
  alignas(64) float values[kChunk];
  for (i64 start = 0; start < matrix.inputs; start += kChunk) {
    const i64 count = std::min<i64>(kChunk, matrix.inputs - start);
    if (matrix.order) {
      for (i64 at = 0; at < count; ++at) {
        const i64 i = matrix.order[start + at];
        values[at] = i == width ? 0 : norm.weight ? (x[i] - centre) * scale * norm.weight[i] : x[i];
        if (i < width && norm.bias) values[at] += norm.bias[i];
      }
    } else {
      for (i64 at = 0, i = start; at < count; at += kLanes, i += kLanes) {
        Vec value = load_some(x + i, count - at);
        if (norm.weight) value = (value - centre) * scale * load_some(norm.weight + i, count - at);
        store(values + at, norm.bias ? value + load_some(norm.bias + i, count - at) : value);
      }
    }
    std::fill(values + count, values + kChunk, 0.f);  // coded panels are read in whole groups
    put(start, values);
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

  __attribute__((always_inline)) void read(const float* from) {
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        low[row][v] = load(from + row * kPanelColumns + v * kLanes);
        high[row][v] = load(from + row * kPanelColumns + kHalfPanel + v * kLanes);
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
