#include "dispatch.h"

namespace vlm {
namespace {

std::vector<const Version*> detect_versions() {
  std::vector<const Version*> versions;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) versions.push_back(&kAvx512);
  if (avx2) versions.push_back(&kAvx2);
#elif defined(__aarch64__)
  versions.push_back(&kNeon);
#endif
  versions.push_back(&kPortable);
  return versions;
}

}  // namespace

const std::vector<const Version*>& runnable_versions() {
  static const auto versions = detect_versions();
  return versions;
}

bool call(std::string_view version, std::string_view operation, const void* arguments, std::size_t size,
          const Threads& threads) {
  for (const Version* candidate : runnable_versions()) {
    if (version == candidate->name) return candidate->run(operation, {arguments, size, threads});
  }
  return false;
}

}  // namespace vlm
