// Finds each row's largest logit exactly, though it reads only a 6-bit copy of most of the output layer.
//
// With x and w rounded to x' and w', |x.w - x'.w'| <= |x| |w - w'| + |x - x'| |w'|. A token whose estimate plus that
// bound is below some token's exact logit cannot be the best. The panels of all the others are computed exactly.

constexpr int kShortlistRun = 32;

// Rounds one run of a column into its group. Adds the squares of its rotated weights, and of their errors.
inline void round_to_6_bits(const float* values, int column, char* group, Vec& squares, Vec& errors) {
  RunValues<kShortlistRun> run(values);
  run.rotate();
  Vec peak{};
  for (const Vec& vector : run.vectors) peak = larger(peak, magnitude(vector));
  const Half stored = bfloat16_above(std::max(max_lanes(peak) / 31.4f, kSmallestScale) / kShortlistRun);
  const float scale = widen(stored) * kShortlistRun;
  std::uint32_t words[kShortlistRun / 4];
  for (int v = 0; v < run.kVectors; ++v) {
    const Vec shifted = multiply_add(run.vectors[v], splat(1 / scale), splat(kRounder + code_bias(kInteger6)));
    const Vec rounded = (shifted - (kRounder + code_bias(kInteger6))) * scale, error = rounded - run.vectors[v];
    store_low_bytes(words + v * kLanes / 4, Bits(shifted));
    squares = multiply_add(rounded, rounded, squares), errors = multiply_add(error, error, errors);
  }
  reinterpret_cast<Half*>(group)[slot_of(column)] = stored;
  auto* to = reinterpret_cast<std::uint32_t*>(group + panel_row_bytes(kBfloat16)) + column;
  for (int word = 0; word < 6; ++word) {
    const std::uint32_t* four = words + word / 3 * 4;
    to[word * kPanelColumns] = four[word % 3] | (four[3] << (6 - 2 * (word % 3)) & 0xc0c0c0c0u);
  }
}

void make_shortlist(const ShortlistArguments& args, const Threads& threads) {
  const Matrix &exact = args.linear.matrix, &rough = args.rough;
  const i64 padded = round_up(exact.inputs, kChunk);
  static thread_local Scratch<float> callers_memory;
  float* memory = callers_memory.reserve(threads.count * padded);
  run_team(threads, [&](Worker& worker) {
    float* values = memory + worker.id * padded;
    std::fill(values, values + padded, 0.f);
    worker.share_range(exact.outputs, [&](i64 output) {
      read_float_column(exact, output, values);
      Vec squares{}, errors{};
      char* group = panel_at(rough, output / kPanelColumns);
      for (i64 start = 0; start < exact.inputs; start += kShortlistRun, group += group_bytes(rough)) {
        round_to_6_bits(values + start, output % kPanelColumns, group, squares, errors);
      }
      const float norm = args.norms[output] = std::sqrt(sum_lanes(squares) / kShortlistRun);
      // The second term covers float32's own rounding, in both products and in these norms.
      args.errors[output] = std::sqrt(sum_lanes(errors) / kShortlistRun) + norm * (padded + 64) * 0x1p-22f;
    });
  });
}

struct RowBound {
  float norm, error, best;  // |x|, |x - x'|, and an exact logit
};

inline RowBound measure_row(const LinearArguments& rough, i64 row) {
  Vec squares{}, errors{};
  read_chunks(rough, row, [&](i64, const float* values) {
    for (int start = 0; start < kChunk; start += kShortlistRun) {
      RunValues<kShortlistRun> run(values + start);
      run.rotate();
      const float scale = run.scale(rough.matrix.input_limit, true);
      for (const Vec& vector : run.vectors) {
        const Vec error = (multiply_add(vector, splat(1 / scale), splat(kRounder)) - kRounder) * scale - vector;
        squares = multiply_add(vector, vector, squares), errors = multiply_add(error, error, errors);
      }
    }
  });
  return {std::sqrt(sum_lanes(squares) / kShortlistRun), std::sqrt(sum_lanes(errors) / kShortlistRun)};
}

// The panel of a row's largest value.
inline i64 best_panel(const float* y, i64 count) {
  i64 best = 0;
  float peak = -INFINITY;
  for (i64 panel = 0; panel < count / kPanelColumns; ++panel, y += kPanelColumns) {
    Vec largest = load(y);
    for (int i = kLanes; i < kPanelColumns; i += kLanes) largest = larger(largest, load(y + i));
    if (max_lanes(largest) > peak) peak = max_lanes(largest), best = panel;
  }
  return best;
}

// A NaN anywhere makes it true.
inline bool may_hold_best(const ShortlistArguments& args, const RowBound& bound, const float* y, i64 first) {
  if (first + kPanelColumns > args.rough.outputs) return true;
  Vec may{};
  for (i64 i = first; i < first + kPanelColumns; i += kLanes) {
    const Vec upper = load(y + i) + bound.norm * load(args.errors + i) + bound.error * load(args.norms + i);
    may = upper < bound.best ? may : splat(1);
  }
  return max_lanes(may) > 0;
}

void best_logits(const ShortlistArguments& args, const Threads& threads) {
  const LinearArguments& exact = args.linear;
  LinearArguments rough = exact;
  rough.matrix = args.rough;
  const i64 inputs = exact.matrix.inputs, outputs = exact.matrix.outputs, panels = panel_count(exact.matrix);
  static thread_local Scratch<float> floats;
  static thread_local Scratch<RowBound> callers_bounds;
  float* packed = floats.reserve(packed_floats(exact.rows, inputs, threads.count));
  RowBound* bounds = callers_bounds.reserve(exact.rows);
  std::atomic<i64> computed{0};
  run_team(threads, [&](Worker& worker) {
    run_linear(worker, rough, packed);
    float* tile = packed + worker.id * expanded_floats(inputs);
    worker.share(exact.rows, [&](i64 row) {
      const float* y = exact.y[row];
      const i64 panel = best_panel(y, outputs), first = panel * kPanelColumns;
      pack_tile(exact, row, row + 1, tile);
      multiply_band(exact, tile, row, row + 1, panel, nullptr);
      bounds[row] = measure_row(rough, row);
      bounds[row].best = *std::max_element(y + first, y + std::min(outputs, first + kPanelColumns));
    });
    const i64 parts = ceil_div(worker.team_size, exact.rows);
    worker.share(exact.rows * parts, [&](i64 item) {
      const i64 row = item / parts;
      pack_tile(exact, row, row + 1, tile);
      // Likely tokens have low ids, so the parts take turns.
      for (i64 first = item % parts * 8; first < panels; first += parts * 8) {
        for (i64 panel = first; panel < std::min(panels, first + 8); ++panel) {
          if (!may_hold_best(args, bounds[row], exact.y[row], panel * kPanelColumns)) continue;
          multiply_band(exact, tile, row, row + 1, panel, nullptr);
          computed.fetch_add(1, std::memory_order_relaxed);
        }
      }
    });
  });
  *args.exact_panels = computed;
}
