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

struct Call {
  const void* bytes;
  std::size_t size;
  const Threads& threads;

  template <class Arguments>
  bool to(void (*kernel)(const Arguments&, const Threads&)) const {
    if (size != sizeof(Arguments)) return false;
    Arguments arguments;
    std::memcpy(&arguments, bytes, size);
    kernel(arguments, threads);
    return true;
  }
};

struct Version {
  const char* name;
  bool (*run)(std::string_view operation, const Call&);
};

extern const Version kAvx512, kAvx2, kNeon, kPortable;

// The versions this CPU can run, fastest first.
const std::vector<const Version*>& runnable_versions();

// False if there is no such version or operation, or if `size` is not the size of the operation's arguments.
bool call(std::string_view version, std::string_view operation, const void* arguments, std::size_t size,
          const Threads& threads);

}  // namespace vlm
