// The operations, written once. Each version includes this file in its own namespace, after defining Vec, Bits,
// splat, multiply_add, load_float16 and its register budget (kLanes, kAccumulators, kRows).

#include "elementwise.h"

#include "tiles.h"

#include "compact.h"
#include "quantised.h"

#include "attention.h"
#include "delta_rule.h"
#include "linear.h"
#include "probe.h"

#include "grouped.h"

#include "experts.h"

#include "decoder.h"

void linear(const LinearArguments& args, const Threads& threads) {
  static thread_local Scratch<float> memory;
  float* packed = memory.reserve(packed_floats(args.rows, args.matrix.inputs, threads.count));
  run_team(threads, [&](Worker& worker) { run_linear(worker, args, packed); });
}

void attention(const AttentionArguments& args, const Threads& threads) {
  static thread_local AttentionPlan callers_plan;
  AttentionPlan& plan = callers_plan;
  plan.fill(args.batch, args.heads, args.cache.block_size, threads.count);
  run_team(threads, [&](Worker& worker) { run_attention(worker, args, plan); });
}

bool run(std::string_view operation, const Call& call) {
  if (operation == "linear") return call.to(linear);
  if (operation == "attention") return call.to(attention);
  if (operation == "decoder") return call.to(decoder);
  if (operation == "compact") return call.to(compact);
  if (operation == "rows") return call.to(read_rows);
  return operation == "probe" && call.to(probe);
}
