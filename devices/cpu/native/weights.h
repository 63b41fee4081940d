// Rounds whole matrices, and reads an output layer's rows back as an embedding.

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

// A run of kLanes columns, each with a scale of its own, into a group of 8-bit codes with float32 scales.
template <int Run>
inline void round_lanes(const float* values, float* group) {
  Vec peaks[4] = {}, squares[4] = {}, scale;
  for (const float* four = values; four < values + Run * kPanelColumns; four += 4 * kPanelColumns) {
    VLM_UNROLL for (int i = 0; i < 4; ++i) {
      const Vec value = load(four + i * kPanelColumns);
      peaks[i] = larger(peaks[i], magnitude(value)), squares[i] = multiply_add(value, value, squares[i]);
    }
  }
  const Vec first = squares[0] + squares[1], second = squares[2] + squares[3], most = larger(first, second);
  for (int lane = 0; lane < kLanes; ++lane) scale[lane] = std::sqrt(most[lane]);
  const Vec peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
  scale = larger(scale / (kNormLimit - rounding_norm(Run)), peak * (1 / 127.f));
  store(group, scale = larger(scale, splat(kSmallestScale)) + 0 * (first + second));
  const Vec inverse = 1 / scale;
  for (int word = 1; word <= Run / 4; ++word) {
    Bits codes = 0x80808080u - Bits(splat(kRounder)) * 0x01010101u;
    VLM_UNROLL for (int i = 0; i < 4; ++i, values += kPanelColumns) {
      codes += Bits(multiply_add(load(values), inverse, splat(kRounder))) << 8 * i;
    }
    store(group + word * kPanelColumns, Vec(codes));
  }
}

// Rounds values[input][kPanelColumns] into a matrix of one panel, and rotates nothing. bfloat16's ties go away from zero.
inline void round_panel(const float* values, const Matrix& matrix) {
  auto* to = reinterpret_cast<float*>(panel_at(matrix, 0));
  const float* end = values + matrix.inputs * kPanelColumns;
  if (matrix.format == kInteger8) {
    return with_run(matrix.run, [&](auto run) {
      for (; values < end; values += run * kPanelColumns, to += group_bytes(matrix) / 4) {
        for (int lane = 0; lane < kPanelColumns; lane += kLanes) round_lanes<run>(values + lane, to + lane);
      }
    });
  }
  for (; values < end; values += kPanelColumns, to += kHalfPanel) {
    for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
      const Bits low = Bits(load(values + lane)) + 0x8000, high = Bits(load(values + kHalfPanel + lane)) + 0x8000;
      store(to + lane, Vec(low >> 16 | (high & 0xffff0000u)));
    }
  }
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
