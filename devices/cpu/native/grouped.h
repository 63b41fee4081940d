// Products in which each group of rows has a matrix of its own: a token's experts, or its sequence's adapter.

constexpr i64 kGroupRows = 96;  // a longer run of rows is cut, so that its tiles stay in L2 and the loads stay even

struct Group {
  i64 matrix, first_row, end_row, first_tile;
};

struct Grouping {
  Group* groups;
  i64 count = 0, tiles = 0;

  static i64 most_groups(i64 rows, i64 runs) { return std::min(rows, runs + rows / kGroupRows); }
  static i64 most_tiles(i64 rows, i64 runs) { return std::min(rows, most_groups(rows, runs) + rows / kRows); }

  void add(i64 matrix, i64 first_row, i64 end_row) {
    for (i64 row = first_row; row < end_row; row += kGroupRows) {
      groups[count++] = {matrix, row, std::min(end_row, row + kGroupRows), tiles};
      tiles += ceil_div(groups[count - 1].end_row - row, kRows);
    }
  }
};

inline i64 most_inputs(const Matrix* matrices, i64 count) {
  i64 most = 0;
  for (i64 i = 0; i < count; ++i) most = std::max(most, matrices[i].inputs);
  return most;
}

inline i64 grouped_floats(i64 tiles, i64 inputs, int threads) {
  return threads * expanded_floats(inputs) + tiles * tile_floats(inputs);
}

// As run_linear, with each group's matrix in place of the arguments' own. None has more than `inputs` inputs.
inline void run_grouped(Worker& worker, LinearArguments args, const Matrix* matrices, i64 inputs,
                        const Grouping& grouping, const i64* sources, float* packed) {
  float* own = packed + worker.id * expanded_floats(inputs);
  packed += worker.team_size * expanded_floats(inputs);
  worker.share(grouping.count, [&](i64 index) {
    const Group& group = grouping.groups[index];
    args.matrix = matrices[group.matrix];
    float* tile = packed + group.first_tile * tile_floats(inputs);
    for (i64 row = group.first_row; row < group.end_row; row += kRows, tile += tile_stride(args.matrix)) {
      pack_tile(args, row, std::min(group.end_row, row + kRows), tile, sources);
    }
  });
  const i64 panels = panel_count(matrices[0]);
  const i64 runs = std::min(panels, ceil_div(4 * worker.team_size, grouping.count));
  worker.share(grouping.count * runs, [&](i64 item) {
    const Group& group = grouping.groups[item / runs];
    const float* tiles = packed + group.first_tile * tile_floats(inputs);
    args.matrix = matrices[group.matrix];
    for (i64 run = item % runs, panel = run * panels / runs; panel < (run + 1) * panels / runs; ++panel) {
      multiply_band(args, tiles, group.first_row, group.end_row, panel, own);
    }
  });
}

inline void run_low_rank(Worker& worker, const LowRankArguments& args, const Grouping& adapters, float* packed) {
  run_grouped(worker, {{}, args.norm, {}, args.x, args.middle}, args.down, args.down->inputs, adapters, nullptr, packed);
  run_grouped(worker, {{}, {}, {}, args.middle.data, args.y}, args.up, args.up->inputs, adapters, nullptr, packed);
}
