// The ceilings that `vlm bench` compares the kernels with.

inline float spin(i64 operations) {
  Vec sums[kAccumulators];
  VLM_UNROLL for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(i);
  for (i64 left = operations; left > 0; left -= 2 * kLanes * kAccumulators) {
    VLM_UNROLL for (int i = 0; i < kAccumulators; ++i) sums[i] = multiply_add(sums[i], splat(0.999f), splat(1));
  }
  VLM_UNROLL for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
  return sum_lanes(sums[0]);
}

// Several streams at once, which keeps more of the memory's requests in flight than one does.
inline float sweep(const char* memory, i64 bytes) {
  constexpr int kStreams = 4;
  const i64 length = bytes / kStreams / 64 * 64 - 64 * 17;
  Vec sums[kStreams] = {};
  for (i64 at = 0; at < length; at += 64) {
    VLM_UNROLL for (int i = 0; i < kStreams; ++i) sums[i] += load(memory + i * length + at);
  }
  return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

void probe(const ProbeArguments& args, const Threads& threads) {
  run_team(threads, [&](Worker& worker) {
    const i64 shares = worker.team_size, bytes = args.bytes / shares;
    worker.share(shares, [&](i64 share) {
      volatile float kept = spin(args.operations / shares) + best_dot().spin(args.integer_operations / shares) +
                            sweep(args.memory + share * bytes, bytes);
      if (bfloat16_dot()) kept = kept + bfloat16_dot()->spin(args.bfloat16_operations / shares);
      if (share == 0) *args.result = kept;
    });
  });
}
