// The versions of the kernels, and the one entry point that picks among them.
#pragma once

// Standard headers come before any target pragma, so their inline functions stay runnable on every CPU.
#include <cmath>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <vector>

#include "team.h"

namespace vlm {

struct Version {
  const char* name;
  void (*linear)(const LinearArguments&, const Threads&);
  void (*attention)(const AttentionArguments&, const Threads&);
  void (*decoder)(const DecoderArguments&, const Threads&);
  void (*probe)(const ProbeArguments&, const Threads&);
};

extern const Version kAvx512, kAvx2, kNeon, kPortable;

// The versions this CPU can run, fastest first.
const std::vector<const Version*>& runnable_versions();

// False if there is no such version or operation, or if `size` is not the size of the operation's arguments.
bool call(std::string_view version, std::string_view operation, const void* arguments, std::size_t size,
          const Threads& threads);

}  // namespace vlm
