// Rounds a whole matrix as it loads, and reads an output layer's rows back as an embedding.

void round_weights(const RoundArguments& args, const Threads& threads) {
  const Matrix& matrix = args.matrix;
  run_team(threads, [&](Worker& worker) {
    worker.share(panel_count(matrix), [&](i64 panel) {
      with_format(args.format, [&](auto format) {
        const auto* weights = static_cast<const typename Numbers<format>::Element*>(args.weights);
        for (int column = 0; column < kPanelColumns; ++column) {
          const i64 row = stored_row(matrix, panel, column);
          if (row >= 0) round_column<format>(weights + row * matrix.inputs, matrix, column, panel_at(matrix, panel));
        }
      });
    });
  });
}

// One output's weights, from floating-point or compact panels.
inline void read_float_column(const Matrix& matrix, i64 output, float* to) {
  const char* panel = panel_at(matrix, output / kPanelColumns);
  const int column = output % kPanelColumns;
  if (matrix.format == kCompact) return read_compact_column(panel, matrix.inputs, column, to);
  with_format(matrix.format, [&](auto format) {
    for (i64 i = 0; i < matrix.inputs; ++i, panel += panel_row_bytes(format)) {
      Vec halves[2];
      load_weights<format>(panel, column % kHalfPanel / kLanes * kLanes, halves[0], halves[1]);
      to[i] = halves[column / kHalfPanel][column % kLanes];
    }
  });
}

// For any panels but those of 4 bits.
void read_rows(const RowsArguments& args, const Threads&) {
  const Matrix& matrix = args.matrix;
  static thread_local Scratch<float> memory;
  for (i64 row = 0; row < args.count; ++row) {
    const i64 index = args.indices[row], column = index % kPanelColumns;
    float* to = args.out + row * matrix.inputs;
    if (index < 0 || index >= matrix.outputs) {
      std::fill(to, to + matrix.inputs, NAN);
      continue;
    }
    const char* panel = panel_at(matrix, index / kPanelColumns);
    if (matrix.format == kInteger8) {
      read_rounded_column(panel, matrix, column, to);
    } else if (matrix.format != kInt8) {
      read_float_column(matrix, index, to);
    } else {
      float* expanded = memory.reserve(expanded_floats(matrix.inputs));
      expand_panel<kInt8>(panel, matrix, expanded);
      for (i64 i = 0; i < matrix.inputs; ++i) to[i] = expanded[i * kPanelColumns + column];
    }
  }
}
