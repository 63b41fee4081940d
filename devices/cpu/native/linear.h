// Matrix products on packed weights, for any number of rows.

constexpr i64 kSlabRows = 1152;   // bounds the copy of the rows
constexpr int kDecodedTiles = 4;  // past this many, expanding a panel costs less than decoding it for each

inline i64 tile_floats(i64 inputs) { return round_up(inputs, kChunk) * kRows; }
inline i64 expanded_floats(i64 inputs) { return round_up(inputs, kChunk) * kPanelColumns; }
// Each thread's expanded panel, then the tiles.
inline i64 packed_floats(i64 rows, i64 inputs, int threads) {
  return threads * expanded_floats(inputs) + ceil_div(std::min(rows, kSlabRows), kRows) * tile_floats(inputs);
}

inline i64 panel_bytes(const Matrix& matrix) {
  if (matrix.format == kCompact) return compact_bytes(matrix.inputs);
  const bool has_groups = is_quantised(matrix.format) || is_integer(matrix.format);
  return has_groups ? ceil_div(matrix.inputs, matrix.group) * group_bytes(matrix)
                    : matrix.inputs * panel_row_bytes(matrix.format);
}

inline char* panel_at(const Matrix& matrix, i64 panel) {
  return const_cast<char*>(static_cast<const char*>(matrix.panels)) + panel * panel_bytes(matrix);
}

// From one tile of this matrix's rows to the next. It is never more than tile_floats(inputs).
inline i64 tile_stride(const Matrix& matrix) {
  if (is_integer(matrix.format)) return rounded_tile_bytes(matrix.inputs, matrix.run) / 4;
  return tile_floats(matrix.inputs) / (matrix.narrows_rows ? 2 : 1);
}

// How many tiles stay in L2 while the panels go by.
inline i64 band_tiles(const Matrix& matrix) {
  return std::max<i64>(48 / kRows, level2_bytes() / 2 / (tile_stride(matrix) * 4));
}

// Bias, activation, gate and residual, while the sums are still in L1.
inline void finish_tile(const LinearArguments& args, const float* sums, i64 panel, i64 first_row, int rows) {
  const Matrix& matrix = args.matrix;
  const i64 first_column = panel * panel_outputs(matrix);
  const i64 columns = std::min(panel_outputs(matrix), matrix.outputs - first_column);
  const float* bias = matrix.bias ? matrix.bias + panel * kPanelColumns : nullptr;
  for (i64 row = first_row; row < first_row + rows; ++row, sums += kPanelColumns) {
    for (i64 column = 0; column < columns; column += kLanes) {
      const i64 output = first_column + column, count = columns - column;
      const auto sum = [&](int half) {
        Vec value = load(sums + half * kHalfPanel + column);
        if (bias) value += load(bias + half * kHalfPanel + column);
        if (args.plus.data) value += load_some(args.plus[row] + half * matrix.outputs + output, count);
        return value;
      };
      Vec value = sum(0);
      if (args.activation.linear != 0) value = activate(value, args.activation);
      if (matrix.gated) value *= sum(1);
      if (args.times.data) value *= load_some(args.times[row] + output, count);
      float* y = args.y[row] + output;
      store_some(y, args.accumulate ? load_some(y, count) + value : value, count);
    }
  }
}

template <Format F>
inline void multiply_rows(int rows, const float* tile, const char* panel, const Matrix& matrix, float* sums) {
  with_rows(rows, [&](auto count) {
    if constexpr (is_quantised(F)) {
      multiply_codes<decltype(count)::value, F>(tile, panel, matrix, sums);
    } else if constexpr (F == kCompact) {
      multiply_compact<decltype(count)::value>(tile, panel, matrix.inputs, sums);
    } else {
      multiply_tile<decltype(count)::value, F>(tile, panel, matrix.inputs, sums);
    }
  });
}

inline void multiply_band(const LinearArguments& args, const float* tiles, i64 first_row, i64 end_row, i64 panel,
                          float* expanded) {
  const Matrix& matrix = args.matrix;
  const char* weights = panel_at(matrix, panel);
  const auto* header = matrix.format == kCompact ? reinterpret_cast<const CompactHeader*>(weights) : nullptr;
  if (header) __builtin_prefetch(header->outliers);
  Format format = matrix.format;
  const bool expands = end_row - first_row > kDecodedTiles * kRows;
  if (expands && is_quantised(format)) {
    const auto expand = format == kInt8   ? expand_panel<kInt8>
                        : format == kInt4 ? expand_panel<kInt4>
                                          : expand_panel<kFloat8>;
    expand(weights, matrix, expanded);
    weights = reinterpret_cast<const char*>(expanded);
    format = kFloat32;
  } else if (expands && header) {
    expand_compact(weights, matrix.inputs, expanded);
    weights = reinterpret_cast<const char*>(expanded);
    format = kBfloat16;
  }
  const auto multiply = format == kBfloat16  ? multiply_rows<kBfloat16>
                        : format == kCompact ? multiply_rows<kCompact>
                        : format == kFloat16 ? multiply_rows<kFloat16>
                        : format == kInt8    ? multiply_rows<kInt8>
                        : format == kInt4    ? multiply_rows<kInt4>
                        : format == kFloat8  ? multiply_rows<kFloat8>
                                             : multiply_rows<kFloat32>;
  const Dot* dot = is_integer(format) ? &best_dot() : matrix.narrows_rows ? bfloat16_dot() : nullptr;
  const i64 stride = tile_stride(matrix), bytes = panel_bytes(matrix);
  // While its tiles pass over an integer panel, each fetches a part of the next.
  const i64 part = std::min<i64>(4096, round_up(bytes / ceil_div(end_row - first_row, kRows), 64));
  const char* next = weights + bytes;
  alignas(64) float sums[kRows * kPanelColumns];
  for (i64 row = first_row; row < end_row; row += kRows, tiles += stride) {
    const int rows = std::min<i64>(kRows, end_row - row);
    for (i64 ahead = row; ahead < row + rows; ++ahead) {
      const float* y = args.y[ahead] + panel * panel_outputs(matrix);
      for (i64 column = 0; column < panel_outputs(matrix); column += kHalfPanel) __builtin_prefetch(y + column, 1);
    }
    if (is_integer(format) && rows == kRows) {
      for (const char* end = next + part; next < end; next += 64) __builtin_prefetch(next, 0, 2);
    }
    dot ? dot->multiply(rows, tiles, weights, matrix, sums) : multiply(rows, tiles, weights, matrix, sums);
    if (header) restore_sums(*header, tiles, rows, sums);
    finish_tile(args, sums, panel, row, rows);
  }
}

// Copies a row of x to its place in a tile.
inline void pack_row(const LinearArguments& args, i64 source, int row, float* tile) {
  const Matrix& matrix = args.matrix;
  if (is_integer(matrix.format) || matrix.narrows_rows) {
    return read_chunks(args, source, [&](i64 start, const float* values) {
      round_chunk(values, matrix, start, row, tile);
    });
  }
  const float boost = matrix.format == kCompact ? kBoost : 1;
  read_chunks(args, source, [&](i64 start, const float* values) {
    for (int i = 0; i < kChunk; i += kLanes) store(tile + start * kRows + row * kChunk + i, load(values + i) * boost);
  });
}

// `sources`, if given, has the row of x for each row.
inline void pack_tile(const LinearArguments& args, i64 first_row, i64 end_row, float* tile,
                      const i64* sources = nullptr) {
  for (i64 row = first_row; row < end_row; ++row) pack_row(args, sources ? sources[row] : row, row - first_row, tile);
}

// `packed` holds packed_floats(rows, inputs, threads).
inline void run_linear(Worker& worker, const LinearArguments& args, float* packed) {
  const i64 inputs = args.matrix.inputs, per_tile = tile_stride(args.matrix), panels = panel_count(args.matrix);
  // A lone tile waits on memory, where long runs prefetch best. More rows wait on arithmetic, and want even loads.
  const i64 runs = std::min<i64>(panels, worker.team_size * (args.rows <= kRows ? 1 : 4));
  float* own = packed + worker.id * expanded_floats(inputs);
  if (0 < args.rows && args.rows <= kRows) {  // each thread copies so few rows sooner than it could wait for them
    bool is_packed = false;
    return worker.share(runs, [&](i64 run) {
      if (!is_packed) pack_tile(args, 0, args.rows, own);
      is_packed = true;
      for (i64 panel = run * panels / runs; panel < (run + 1) * panels / runs; ++panel) {
        multiply_band(args, own, 0, args.rows, panel, nullptr);
      }
    });
  }
  packed += worker.team_size * expanded_floats(inputs);
  for (i64 slab = 0; slab < args.rows; slab += kSlabRows) {
    const i64 end = std::min(args.rows, slab + kSlabRows), tiles = ceil_div(end - slab, kRows);
    worker.share_range(end - slab, [&](i64 row) {
      pack_row(args, slab + row, row % kRows, packed + row / kRows * per_tile);
    });
    const i64 bands = ceil_div(tiles, band_tiles(args.matrix));
    worker.share(bands * runs, [&](i64 item) {
      const i64 band = item / runs, run = item % runs;
      const i64 first_tile = band * tiles / bands, end_row = std::min(end, slab + (band + 1) * tiles / bands * kRows);
      for (i64 panel = run * panels / runs; panel < (run + 1) * panels / runs; ++panel) {
        multiply_band(args, packed + first_tile * per_tile, slab + first_tile * kRows, end_row, panel, own);
      }
    });
  }
}
