// A decoder's operations in one call: the threads wake once a step, and the GIL is given up once.

inline void run_combine(Worker& worker, const CombineArguments& args, i64 tokens) {
  worker.share_range(tokens, [&](i64 token) {
    float *__restrict x = args.x[token], *__restrict y = args.y[token];
    normalise_in_place(x, args.width, args.norm);
    const float gate = args.gate.data ? sigmoid(*args.gate[token]) : 1, scale = args.scale;
    for (i64 i = 0; i < args.width; ++i) y[i] = ((args.accumulate ? y[i] : 0) + x[i] * gate) * scale;
  });
}

template <class Arguments>
inline const Arguments& arguments_of(const Operation& operation) {
  return *static_cast<const Arguments*>(operation.arguments);
}

// All that a call needs beyond its operations' own buffers.
class DecoderMemory {
 public:
  float* packed;
  std::vector<AttentionPlan> plans;
  ExpertsMemory experts;
  Grouping adapters, *sorted;  // the second has one for each operation

  void reserve(const DecoderArguments& args, int threads) {
    const Batch& batch = args.batch;
    const i64 tokens = batch.query_starts[batch.sequences];
    group_by_adapter(args);
    i64 floats = 0, filled_plans = 0, picks = 0, count = 0, inner = 0, width = 0;
    for (const Operation* operation = args.operations; operation < args.operations + args.count; ++operation) {
      if (operation->kind == kLinear) {
        const i64 inputs = arguments_of<LinearArguments>(*operation).matrix.inputs;
        floats = std::max(floats, packed_floats(tokens, inputs, threads));
      } else if (operation->kind == kLowRank) {
        const auto& own = arguments_of<LowRankArguments>(*operation);
        floats = std::max(floats, grouped_floats(adapters.tiles, std::max(own.down->inputs, own.up->inputs), threads));
      } else if (operation->kind == kExperts) {
        const auto& own = arguments_of<ExpertsArguments>(*operation);
        const i64 inputs = std::max(most_inputs(own.gate_up, own.experts), most_inputs(own.down, own.experts));
        picks = std::max(picks, tokens * own.chosen), count = std::max(count, own.experts);
        inner = std::max(inner, own.gate_up->outputs), width = own.down->outputs;
        floats = std::max(floats, grouped_floats(Grouping::most_tiles(picks, count), inputs, threads));
      } else if (operation->kind == kAttention) {
        const auto& own = arguments_of<LayerAttention>(*operation);
        if (filled_plans >> own.plan & 1) continue;
        filled_plans |= i64{1} << own.plan;
        plans.resize(std::max<std::size_t>(plans.size(), own.plan + 1));
        plans[own.plan].fill(batch, own.attention.heads, own.attention.cache.block_size, threads);
      }
    }
    packed = packed_.reserve(floats);
    sorted = sorted_.reserve(args.count);
    if (picks) reserve_experts(picks, count, inner, width);
  }

 private:
  void group_by_adapter(const DecoderArguments& args) {
    const i64 *starts = args.batch.query_starts, sequences = args.batch.sequences;
    adapters = {adapter_groups_.reserve(Grouping::most_groups(starts[sequences], sequences))};
    for (i64 first = 0, end = 1; first < sequences; ++end) {
      if (end < sequences && args.adapters[end] == args.adapters[first]) continue;
      adapters.add(args.adapters[first], starts[first], starts[end]);
      first = end;
    }
  }

  void reserve_experts(i64 picks, i64 count, i64 inner, i64 width) {
    i64* numbers = numbers_.reserve(3 * picks + count);
    float* floats = floats_.reserve(picks * (inner + width + 1));
    const Grouping grouping{expert_groups_.reserve(Grouping::most_groups(picks, count))};
    experts = {numbers, numbers + picks, numbers + 2 * picks, numbers + 3 * picks,
               floats + picks * (inner + width), floats, floats + picks * inner, grouping};
  }

  Scratch<float> packed_, floats_;
  Scratch<i64> numbers_;
  Scratch<Group> adapter_groups_, expert_groups_;
  Scratch<Grouping> sorted_;
};

inline void run_operation(Worker& worker, const DecoderArguments& args, i64 index, DecoderMemory& memory) {
  const Operation& operation = args.operations[index];
  const i64 tokens = args.batch.query_starts[args.batch.sequences];
  switch (operation.kind) {
    case kLinear: {
      LinearArguments linear = arguments_of<LinearArguments>(operation);
      linear.rows = tokens;
      return run_linear(worker, linear, memory.packed);
    }
    case kAttention: {
      LayerAttention layer = arguments_of<LayerAttention>(operation);
      layer.attention.batch = args.batch;
      if (layer.has_window_blocks) layer.attention.batch.blocks = args.window_blocks;
      if (layer.sees_ahead) layer.attention.ends = args.ends;
      return run_attention(worker, layer.attention, memory.plans[layer.plan]);
    }
    case kDeltaRule:
      return run_delta_rule(worker, arguments_of<DeltaRuleArguments>(operation), args.batch, args.states,
                            args.token_states);
    case kExperts:
      return run_experts(worker, arguments_of<ExpertsArguments>(operation), tokens, memory.experts,
                         memory.sorted[index], memory.packed);
    case kLowRank:
      return run_low_rank(worker, arguments_of<LowRankArguments>(operation), memory.adapters, memory.packed);
    case kCombine:
      return run_combine(worker, arguments_of<CombineArguments>(operation), tokens);
  }
}

void decoder(const DecoderArguments& args, const Threads& threads) {
  static thread_local DecoderMemory callers_memory;
  DecoderMemory& memory = callers_memory;
  memory.reserve(args, threads.count);
  run_team(threads, [&](Worker& worker) {
    for (i64 index = 0; index < args.count; ++index) run_operation(worker, args, index, memory);
  });
}
