// The versions of the kernels, and the one entry point that picks among them.
#pragma once

// Standard headers come before any target pragma, so their inline functions stay runnable on every CPU.
#include <cmath>
#include <cstring>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "team.h"

// The functions between these two may use more instructions than the rest of the build.
#define VLM_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define VLM_BEGIN_TARGET(names) VLM_PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define VLM_END_TARGET VLM_PRAGMA(clang attribute pop)
#else
#define VLM_BEGIN_TARGET(names) VLM_PRAGMA(GCC push_options) VLM_PRAGMA(GCC target(names))
#define VLM_END_TARGET VLM_PRAGMA(GCC pop_options)
#endif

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

// The product of a tile of rounded rows and a panel. A version has one for each kind of instruction.
struct Dot {
  const char* name;
  void (*multiply)(int rows, const void* tile, const char* panel, const Matrix&, float* sums);
  float (*spin)(i64 operations);
};

struct Version {
  const char* name;
  bool (*run)(std::string_view operation, const Call&);
  const Dot& (*best_dot)();      // for integers
  const Dot* (*bfloat16_dot)();  // null if this CPU has none
};

extern const Version kAvx512, kAvx2, kNeon, kPortable;

// The versions this CPU can run, fastest first.
const std::vector<const Version*>& runnable_versions();

// False if there is no such version or operation, or if `size` is not the size of the operation's arguments.
bool call(std::string_view version, std::string_view operation, const void* arguments, std::size_t size,
          const Threads& threads);

}  // namespace vlm
