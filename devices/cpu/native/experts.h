// A mixture of experts: routing, the experts' MLPs on the tokens sorted by expert, and the weighted sum.

// A pick is one of a token's chosen experts. Pick p belongs to token p / chosen.
struct ExpertsMemory {
  i64 *experts, *places;  // by pick: its expert, and its place once sorted
  i64 *tokens;            // by place
  i64* starts;            // by expert
  float *weights, *middle, *results;
  Grouping grouping;
};

// Picks a token's experts. It overwrites the logits.
inline void route(const ExpertsArguments& args, float* logits, i64* experts, float* weights) {
  const float largest = *std::max_element(logits, logits + args.experts);
  float total = 0, chosen_total = 0;
  for (i64 i = 0; i < args.experts && !args.normalises; ++i) total += std::exp(logits[i] - largest);
  for (i64 pick = 0; pick < args.chosen; ++pick) {
    experts[pick] = std::max_element(logits, logits + args.experts) - logits;
    chosen_total += weights[pick] = std::exp(logits[experts[pick]] - largest);
    logits[experts[pick]] = -INFINITY;
  }
  for (i64 pick = 0; pick < args.chosen; ++pick) {
    weights[pick] /= args.normalises ? chosen_total : total;
    if (args.scales) weights[pick] *= args.scales[experts[pick]];
  }
}

inline void sort_picks(const ExpertsArguments& args, i64 picks, ExpertsMemory& memory) {
  i64* starts = memory.starts;
  std::fill(starts, starts + args.experts, 0);
  for (i64 pick = 0; pick < picks; ++pick) ++starts[memory.experts[pick]];
  memory.grouping.count = memory.grouping.tiles = 0;
  for (i64 expert = 0, row = 0; expert < args.experts; ++expert) {
    const i64 end = row + starts[expert];
    memory.grouping.add(expert, starts[expert] = row, end);
    row = end;
  }
  for (i64 pick = 0; pick < picks; ++pick) {
    memory.places[pick] = starts[memory.experts[pick]]++;
    memory.tokens[memory.places[pick]] = pick / args.chosen;
  }
}

// `sorted` is this layer's own: a late thread must count the same items as the others did, after they have moved on.
inline void run_experts(Worker& worker, const ExpertsArguments& args, i64 tokens, ExpertsMemory& memory,
                        Grouping& sorted, float* packed) {
  const i64 inner = args.gate_up->outputs, width = args.down->outputs;
  worker.share_range(tokens, [&](i64 token) {
    route(args, args.logits[token], memory.experts + token * args.chosen, memory.weights + token * args.chosen);
  });
  worker.share(1, [&](i64) {
    sort_picks(args, tokens * args.chosen, memory);
    sorted = memory.grouping;
  });
  const Rows middle{memory.middle, inner}, results{memory.results, width};
  run_grouped(worker, {{}, args.norm, args.activation, args.x, middle}, args.gate_up,
              most_inputs(args.gate_up, args.experts), sorted, memory.tokens, packed);
  run_grouped(worker, {{}, {}, {}, middle.data, results}, args.down, most_inputs(args.down, args.experts), sorted,
              nullptr, packed);
  worker.share_range(tokens, [&](i64 token) {
    float* __restrict y = args.y[token];
    if (!args.accumulate) std::fill(y, y + width, 0.f);
    for (i64 pick = token * args.chosen; pick < (token + 1) * args.chosen; ++pick) {
      const float weight = memory.weights[pick], *result = results[memory.places[pick]];
      for (i64 i = 0; i < width; ++i) y[i] += weight * result[i];
    }
  });
}
