// The work around a bfloat16 product of torch's: the norm before it, its weights out of their panels, and the bias,
// activation and residual after it. So one packed copy of the weights serves both kinds of arithmetic.

void narrow_rows(const BridgeArguments& args, const Threads& threads) {
  const i64 inputs = args.linear.matrix.inputs;
  run_team(threads, [&](Worker& worker) {
    worker.share_range(args.linear.rows, [&](i64 row) {
      read_chunks(args.linear, row, [&](i64 start, const float* values) {
        Numbers<kBfloat16>::write(values, std::min<i64>(kChunk, inputs - start), args.x + row * inputs + start);
      });
    });
  });
}

void unpack_panels(const BridgeArguments& args, const Threads& threads) {
  const Matrix& matrix = args.linear.matrix;
  const i64 stride = args.count * kPanelColumns, row_bytes = panel_row_bytes(kBfloat16);
  run_team(threads, [&](Worker& worker) {
    worker.share_range(args.count, [&](i64 index) {
      const char* panel = panel_at(matrix, args.first + index);
      Half* to = args.weights + index * kPanelColumns;
      for (i64 i = 0; i < matrix.inputs; ++i) std::memcpy(to + i * stride, panel + i * row_bytes, row_bytes);
    });
  });
}

void finish_rows(const BridgeArguments& args, const Threads& threads) {
  run_team(threads, [&](Worker& worker) {
    worker.share_range(args.linear.rows, [&](i64 row) {
      for (i64 index = 0; index < args.count; ++index) {
        alignas(64) float sums[kPanelColumns];
        const auto* from = reinterpret_cast<const char*>(args.sums + (row * args.count + index) * kPanelColumns);
        for (int lane = 0; lane < kHalfPanel; lane += kLanes) {
          Vec low, high;
          load_weights<kBfloat16>(from, lane, low, high);
          store(sums + lane, low), store(sums + kHalfPanel + lane, high);
        }
        finish_tile(args.linear, sums, args.first + index, row, 1);
      }
    });
  });
}
