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

// For compact panels, and those that were rounded to 8 bits as they loaded.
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
    if (matrix.format == kCompact) {
      read_compact_column(panel, matrix.inputs, column, to);
    } else if (matrix.format == kInteger8) {
      read_rounded_column(panel, matrix, column, to);
    } else {
      float* expanded = memory.reserve(expanded_floats(matrix.inputs));
      expand_panel<kInt8>(panel, matrix, expanded);
      for (i64 i = 0; i < matrix.inputs; ++i) to[i] = expanded[i * kPanelColumns + column];
    }
  }
}
