// A tile of bfloat16 rows times a bfloat16 panel, with float32 sums. `dot` adds the products of each word's two halves.

template <int Rows>
__attribute__((noinline)) void multiply_pairs(const Half* chunk, const char* weights, i64 inputs, float* sums) {
  constexpr int kRowBytes = panel_row_bytes(kBfloat16);
  TileSums<Rows, 1> pass;
  // The panel pairs two columns, and the instruction wants two inputs.
  const auto add = [&](const Half* x, Bits first, Bits second) __attribute__((always_inline)) {
    const Bits low = (first & 0xffff) | second << 16, high = first >> 16 | (second & 0xffff0000u);
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      const Bits pair = repeated(x + row * kChunk);
      pass.low[row][0] = dot(pass.low[row][0], low, pair), pass.high[row][0] = dot(pass.high[row][0], high, pair);
    }
  };
  for (i64 left = inputs; left > 0; left -= kChunk, chunk += kRows * kChunk) {
    const Half *x = chunk, *end = chunk + std::min<i64>(kChunk, left);
    for (; x + 1 < end; x += 2, weights += 2 * kRowBytes) {
      __builtin_prefetch(weights + kPrefetchBytes), __builtin_prefetch(weights + kPrefetchBytes + kRowBytes);
      add(x, load_once(weights), load_once(weights + kRowBytes));
    }
    if (x < end) add(x, load_once(weights), Bits{});
  }
  pass.write(sums);
}

void multiply(int rows, const void* tile, const char* panel, const Matrix& matrix, float* sums) {
  with_rows(rows, [&](auto count) {
    multiply_pairs<decltype(count)::value>(static_cast<const Half*>(tile), panel, matrix.inputs, sums);
  });
}

// Does so many operations in registers, as fast as the CPU can.
float spin(i64 operations) {
  Vec sums[kAccumulators] = {};
  Bits pairs{};
  for (i64 left = operations; left > 0; left -= 4 * kLanes * kAccumulators) {
    VLM_UNROLL for (Vec& sum : sums) pin(pairs), sum = dot(sum, pairs, pairs);
  }
  VLM_UNROLL for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
  return sums[0][0];
}

const Dot kDot{"AVX-512 BF16", multiply, spin};
