// The operations, written once. Each version includes this file in its own namespace, after defining Vec, Bits,
// splat, multiply_add, load_float16, load_halves, load_int8, store_low_bytes and its register budget (kLanes,
// kAccumulators, kRows). Afterwards it defines best_dot and bfloat16_dot.

#include "elementwise.h"

#include "tiles.h"

#include "compact.h"
#include "quantised.h"

#include "rounding.h"

#include "pages.h"

#include "attention.h"
#include "delta_rule.h"
#include "linear.h"
#include "probe.h"

#include "bridge.h"
#include "grouped.h"
#include "weights.h"

#include "experts.h"
#include "rounded_attention.h"
#include "shortlist.h"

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
  if (operation == "round") return call.to(round_weights);
  if (operation == "integer_attention") return call.to(rounded_attention<true>);
  if (operation == "bfloat16_attention") return bfloat16_dot() && call.to(rounded_attention<false>);
  if (operation == "narrow_rows") return call.to(narrow_rows);
  if (operation == "unpack_panels") return call.to(unpack_panels);
  if (operation == "finish_rows") return call.to(finish_rows);
  if (operation == "make_shortlist") return call.to(make_shortlist);
  if (operation == "best_logits") return call.to(best_logits);
  if (operation == "rows") return call.to(read_rows);
  return operation == "probe" && call.to(probe);
}
