// Matrix products on packed weights, for any number of rows.
//
// Each output is one chain of multiply-adds in input order, whatever tile it falls in. So a row's result does not
// depend on the other rows, nor on the number of threads.

constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kChunk = 64;           // a tile of rows is copied as [chunk][kRows][kChunk], which has fixed offsets
constexpr i64 kSlabRows = 1152;      // bounds that copy
constexpr i64 kBandBytes = 300'000;  // the rows that stay in L2 while the panels go by
constexpr int kPrefetchBytes = 2048;

inline i64 tile_floats(i64 inputs) { return round_up(inputs, kChunk) * kRows; }
inline i64 expanded_floats(i64 inputs) { return round_up(inputs, kChunk) * kPanelColumns; }
// Each thread's expanded panel, then the tiles.
inline i64 packed_floats(i64 rows, i64 inputs, int threads) {
  return threads * expanded_floats(inputs) + ceil_div(std::min(rows, kSlabRows), kRows) * tile_floats(inputs);
}
constexpr int panel_row_bytes(Format format) { return kPanelColumns * (format == kFloat32 ? 4 : 2); }
constexpr bool is_quantised(Format format) { return format == kInt8 || format == kInt4; }
constexpr int code_bits(Format format) { return format == kInt8 ? 8 : 4; }
constexpr int kWordRowBytes = 4 * kHalfPanel;
constexpr int header_bytes(Format format) { return kWordRowBytes * (format == kInt8 ? 1 : 2); }
constexpr int group_bytes(Format format) { return header_bytes(format) + kChunk * kPanelColumns * code_bits(format) / 8; }
inline i64 panel_bytes(const Matrix& matrix) {
  return is_quantised(matrix.format) ? ceil_div(matrix.inputs, kChunk) * group_bytes(matrix.format)
                                     : matrix.inputs * panel_row_bytes(matrix.format);
}

inline void pack_row(const float* __restrict x, i64 inputs, const Norm& norm, float* __restrict to) {
  const float scale = norm.weight ? inverse_rms(x, inputs, norm.eps) : 1;
  for (i64 start = 0; start < inputs; start += kChunk, to += kRows * kChunk) {
    const i64 count = std::min<i64>(kChunk, inputs - start);
    if (norm.weight) {
      for (i64 i = 0; i < count; ++i) to[i] = x[start + i] * scale * norm.weight[start + i];
    } else {
      for (i64 i = 0; i < count; ++i) to[i] = x[start + i];
    }
    for (i64 i = count; i < kChunk; ++i) to[i] = 0;  // quantised tiles read whole groups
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

template <int Rows, Format F>
__attribute__((noinline)) void multiply_tile(const float* tile, const char* panel, i64 inputs, float* sums) {
  constexpr int kVectors = vectors_per_pass(Rows);
  for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
    Vec low[Rows][kVectors] = {}, high[Rows][kVectors] = {};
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
        VLM_UNROLL for (int row = 0; row < Rows; ++row) {
          const Vec input = splat(x[row * kChunk]);
          VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
            low[row][v] = multiply_add(input, low_weights[v], low[row][v]);
            high[row][v] = multiply_add(input, high_weights[v], high[row][v]);
          }
        }
      }
    }
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(sums + row * kPanelColumns + lane + v * kLanes, low[row][v]);
        store(sums + row * kPanelColumns + kHalfPanel + lane + v * kLanes, high[row][v]);
      }
    }
  }
}

using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));

// The weights of one group, for kLanes columns of both halves.
template <Format F>
struct Codes {
  static constexpr int kBits = code_bits(F), kInputsPerWord = 16 / kBits;
  Vec scales[2], offsets[2];

  void read_header(const char* group, int lane) {
    load_weights<kBfloat16>(group, lane, scales[0], scales[1]);
    if constexpr (F == kInt4) load_weights<kBfloat16>(group + kWordRowBytes, lane, offsets[0], offsets[1]);
  }

  Vec weights(Bits words, int input, int half) const {
    const Signed codes = Signed(words << (32 - kBits * (2 * input + half + 1))) >> (32 - kBits);
    const Vec values = __builtin_convertvector(codes, Vec);
    if constexpr (F == kInt4) return multiply_add(values, scales[half], offsets[half]);
    return values * scales[half];
  }
};

// The same chain of multiply-adds as on the expanded weights, so the two ways agree to the bit.
template <int Rows, Format F>
__attribute__((noinline)) void multiply_codes(const float* tile, const char* panel, i64 inputs, float* sums) {
  constexpr int kVectors = Rows == 1 ? std::min(2, kHalfPanel / kLanes) : 1;
  for (int lane = 0; lane < kHalfPanel; lane += kVectors * kLanes) {
    Vec totals[Rows][kVectors][2] = {};
    const char* group = panel;
    const float* chunk = tile;
    for (i64 left = inputs; left > 0; left -= kChunk, chunk += kRows * kChunk, group += group_bytes(F)) {
      Codes<F> codes[kVectors];
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) codes[v].read_header(group, lane + v * kLanes);
      const char* words = group + header_bytes(F);
      for (const float* x = chunk; x < chunk + kChunk; x += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
        __builtin_prefetch(words + kPrefetchBytes);
        VLM_UNROLL for (int input = 0; input < Codes<F>::kInputsPerWord; ++input) {
          VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
            VLM_UNROLL for (int half = 0; half < 2; ++half) {
              const Vec weights = codes[v].weights(Bits(load(words + 4 * (lane + v * kLanes))), input, half);
              VLM_UNROLL for (int row = 0; row < Rows; ++row) {
                totals[row][v][half] = multiply_add(splat(x[row * kChunk + input]), weights, totals[row][v][half]);
              }
            }
          }
        }
      }
    }
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      VLM_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(sums + row * kPanelColumns + lane + v * kLanes, totals[row][v][0]);
        store(sums + row * kPanelColumns + kHalfPanel + lane + v * kLanes, totals[row][v][1]);
      }
    }
  }
}

// To a float32 panel, which pays once several tiles use it.
template <Format F>
inline void expand_panel(const char* group, i64 inputs, float* to) {
  for (i64 left = inputs; left > 0; left -= kChunk, group += group_bytes(F), to += kChunk * kPanelColumns) {
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      Codes<F> codes;
      codes.read_header(group, lane);
      const char* words = group + header_bytes(F) + 4 * lane;
      for (int first = 0; first < kChunk; first += Codes<F>::kInputsPerWord, words += kWordRowBytes) {
        VLM_UNROLL for (int input = 0; input < Codes<F>::kInputsPerWord; ++input) {
          float* row = to + (first + input) * kPanelColumns + lane;
          store(row, codes.weights(Bits(load(words)), input, 0));
          store(row + kHalfPanel, codes.weights(Bits(load(words)), input, 1));
        }
      }
    }
  }
}

inline i64 panel_outputs(const Matrix& matrix) { return matrix.gated ? kHalfPanel : kPanelColumns; }

// Bias, activation, gate and residual, while the sums are still in L1.
inline void finish_tile(const LinearArguments& args, const float* sums, i64 panel, i64 first_row, int rows) {
  const Matrix& matrix = args.matrix;
  const i64 first_column = panel * panel_outputs(matrix);
  const i64 columns = std::min(panel_outputs(matrix), matrix.outputs - first_column);
  const float* bias = matrix.bias ? matrix.bias + panel * kPanelColumns : nullptr;
  for (int row = 0; row < rows; ++row, sums += kPanelColumns) {
    float* y = args.y + (first_row + row) * matrix.outputs + first_column;
    for (i64 column = 0; column < columns; column += kLanes) {
      Vec value = load(sums + column);
      if (bias) value += load(bias + column);
      if (args.activation.linear != 0) value = activate(value, args.activation);
      if (matrix.gated) value *= load(sums + kHalfPanel + column) + (bias ? load(bias + kHalfPanel + column) : Vec{});
      if (column + kLanes <= columns) {
        store(y + column, args.accumulate ? load(y + column) + value : value);
        continue;
      }
      for (i64 i = column; i < columns; ++i) y[i] = args.accumulate ? y[i] + value[i - column] : value[i - column];
    }
  }
}

template <Format F>
inline void multiply_rows(int rows, const float* tile, const char* panel, i64 inputs, float* sums) {
  with_rows(rows, [=](auto count) {
    if constexpr (is_quantised(F)) {
      multiply_codes<decltype(count)::value, F>(tile, panel, inputs, sums);
    } else {
      multiply_tile<decltype(count)::value, F>(tile, panel, inputs, sums);
    }
  });
}

inline void multiply_band(const LinearArguments& args, const float* tiles, i64 first_row, i64 end_row, i64 panel,
                          float* expanded) {
  const Matrix& matrix = args.matrix;
  const char* weights = static_cast<const char*>(matrix.panels) + panel * panel_bytes(matrix);
  Format format = matrix.format;
  if (is_quantised(format) && end_row - first_row > kRows) {
    (format == kInt8 ? expand_panel<kInt8> : expand_panel<kInt4>)(weights, matrix.inputs, expanded);
    weights = reinterpret_cast<const char*>(expanded);
    format = kFloat32;
  }
  const auto multiply = format == kBfloat16  ? multiply_rows<kBfloat16>
                        : format == kFloat16 ? multiply_rows<kFloat16>
                        : format == kInt8    ? multiply_rows<kInt8>
                        : format == kInt4    ? multiply_rows<kInt4>
                                             : multiply_rows<kFloat32>;
  alignas(64) float sums[kRows * kPanelColumns];
  for (i64 row = first_row; row < end_row; row += kRows, tiles += tile_floats(matrix.inputs)) {
    const int rows = std::min<i64>(kRows, end_row - row);
    multiply(rows, tiles, weights, matrix.inputs, sums);
    finish_tile(args, sums, panel, row, rows);
  }
}

// `packed` holds packed_floats(rows, inputs, threads).
inline void run_linear(Worker& worker, const LinearArguments& args, float* packed) {
  const i64 inputs = args.matrix.inputs, per_tile = tile_floats(inputs);
  const i64 panels = ceil_div(args.matrix.outputs, panel_outputs(args.matrix));
  float* expanded = packed + worker.id * expanded_floats(inputs);
  packed += worker.team_size * expanded_floats(inputs);
  for (i64 slab = 0; slab < args.rows; slab += kSlabRows) {
    const i64 end = std::min(args.rows, slab + kSlabRows), tiles = ceil_div(end - slab, kRows);
    worker.share(tiles, [&](i64 tile) {
      const i64 first = slab + tile * kRows;
      for (i64 row = first; row < std::min(end, first + kRows); ++row) {
        pack_row(args.x + row * inputs, inputs, args.norm, packed + tile * per_tile + (row - first) * kChunk);
      }
    });
    const i64 bands = ceil_div(tiles, std::max<i64>(48 / kRows, kBandBytes / (per_tile * 4)));
    // A lone tile waits on memory, where long runs prefetch best. More rows wait on arithmetic, and want even loads.
    const i64 runs = std::min<i64>(panels, worker.team_size * (tiles == 1 ? 1 : 4));
    worker.share(bands * runs, [&](i64 item) {
      const i64 band = item / runs, run = item % runs;
      const i64 first_tile = band * tiles / bands, end_row = std::min(end, slab + (band + 1) * tiles / bands * kRows);
      for (i64 panel = run * panels / runs; panel < (run + 1) * panels / runs; ++panel) {
        multiply_band(args, packed + first_tile * per_tile, slab + first_tile * kRows, end_row, panel, expanded);
      }
    });
  }
}
