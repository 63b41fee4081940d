// The operations, written once. Each version includes this file in its own namespace, after defining Vec, Bits,
// splat, multiply_add, load_float16 and its register budget (kLanes, kAccumulators, kRows).

#include "elementwise.h"

#include "tiles.h"

#include "compact.h"
#include "quantised.h"

#include "attention.h"
#include "linear.h"
#include "probe.h"

inline float* reserve_packed(i64 rows, i64 inputs, const Threads& threads) {
  static thread_local Scratch<float> memory;
  return memory.reserve(packed_floats(rows, inputs, threads.count));
}

void linear(const LinearArguments& args, const Threads& threads) {
  float* packed = reserve_packed(args.rows, args.matrix.inputs, threads);
  run_team(threads, [&](Worker& worker) { run_linear(worker, args, packed); });
}

void attention(const AttentionArguments& args, const Threads& threads) {
  const AttentionPlan plan(args.batch, args.heads, args.cache.block_size, threads.count);
  run_team(threads, [&](Worker& worker) { run_attention(worker, args, plan); });
}

// Every layer in one call: the threads wake once a step, and the GIL is given up once.
void decoder(const DecoderArguments& args, const Threads& threads) {
  static thread_local Scratch<float> memory;
  const Heads& heads = args.heads;
  const i64 tokens = args.batch.query_starts[args.batch.sequences];
  const i64 qkv_width = (heads.query + 2 * heads.kv) * heads.size;
  i64 widest = heads.query * heads.size;
  for (i64 i = 0; i < args.layer_count; ++i) {
    widest = std::max({widest, args.layers[i].qkv.inputs, args.layers[i].down.inputs});
  }
  float* qkv = memory.reserve(tokens * (qkv_width + widest));
  float* inner = qkv + tokens * qkv_width;  // the attention's output, then the MLP's middle
  float* packed = reserve_packed(tokens, widest, threads);
  const AttentionPlan plan(args.batch, heads, args.cache.block_size, threads.count);
  const HeadRows q{qkv, qkv_width, heads.size}, k{q.data + heads.query * heads.size, qkv_width, heads.size},
      v{k.data + heads.kv * heads.size, qkv_width, heads.size};

  run_team(threads, [&](Worker& worker) {
    for (i64 half = args.first_half; half < args.end_half; ++half) {
      const Layer& layer = args.layers[half / 2];
      if (half % 2) {
        run_linear(worker, {layer.gate_up, layer.mlp_norm, args.activation, args.hidden, inner, tokens, false}, packed);
        run_linear(worker, {layer.down, {}, {}, inner, args.hidden, tokens, !args.partial}, packed);
        continue;
      }
      Cache cache = args.cache;
      cache.data += half / 2 * cache.layer_stride;
      run_linear(worker, {layer.qkv, layer.attention_norm, {}, args.hidden, qkv, tokens, false}, packed);
      const AttentionArguments attention{
          q, k, v, inner, heads, layer.q_norm, layer.k_norm, args.cos, args.sin, args.batch, cache, true, layer.window};
      run_attention(worker, attention, plan);
      run_linear(worker, {layer.out, {}, {}, inner, args.hidden, tokens, !args.partial}, packed);
    }
  });
}

bool run(std::string_view operation, const Call& call) {
  if (operation == "linear") return call.to(linear);
  if (operation == "attention") return call.to(attention);
  if (operation == "decoder") return call.to(decoder);
  if (operation == "compact") return call.to(compact);
  if (operation == "rows") return call.to(read_rows);
  return operation == "probe" && call.to(probe);
}
