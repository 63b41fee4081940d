// Serves kernel calls under an emulator. Tensors live in a file that both sides map; calls come on stdin.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <string>

#include "dispatch.h"

static void fork_threads(void (*body)(void*), void* data, unsigned count, unsigned) {
  std::vector<std::thread> others;
  while (others.size() + 1 < count) others.emplace_back(body, data);
  body(data);
  for (auto& thread : others) thread.join();
}

int main(int, char** argv) {
  const int file = open(argv[1], O_RDWR);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::cout << reinterpret_cast<std::uintptr_t>(memory) << std::endl;
  std::string version, operation;
  for (std::size_t size; std::cin >> version >> operation >> size;) {
    // The arguments are at the start of the file.
    std::cout << vlm::call(version, operation, memory, size, {fork_threads, 3}) << std::endl;
  }
}
