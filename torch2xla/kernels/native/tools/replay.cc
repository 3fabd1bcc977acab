// Runs one recorded call of a kernel, with no XLA, so that it can be built for a sanitizer or for
// another processor. Each buffer gets exactly its size, and the outputs start out as NaN.
//
// It reads counts and sizes as int64: the threads, the numbers, the inputs with their bytes, and
// the outputs' sizes, each with whether it starts out as the last input. It writes the outputs'
// bytes. Given no threads, it writes the features.
#include <stdio.h>

#include <thread>
#include <vector>

#include "kernels.h"

static int64_t next() {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) abort();
  return number;
}

int main() {
  int64_t count = next(), features[3];
  torch2xla_features(features);
  if (!count) return fwrite(features, sizeof features, 1, stdout) != 1;
  std::vector<int64_t> numbers(next()), sizes;
  for (int64_t& number : numbers) number = next();
  std::vector<char*> inputs(next());
  for (char*& input : inputs) {
    size_t size = next();
    if (fread(input = (char*)malloc(size), 1, size, stdin) != size) abort();
  }
  std::vector<char*> outputs(next());
  for (char*& output : outputs) {
    sizes.push_back(next());
    memset(output = (char*)malloc(sizes.back()), 0xff, sizes.back());
    if (next()) memcpy(output, inputs.back(), sizes.back());
  }
  std::vector<std::thread> threads;
  auto schedule = [](void* threads, void (*task)(void*), void* data) {
    ((std::vector<std::thread>*)threads)->emplace_back(task, data);
  };
  Call call(numbers.data(), inputs.data(), outputs.data(), {count, &threads, schedule});
  kKernels[call.number()](call);
  for (std::thread& thread : threads) thread.join();
  for (size_t i = 0; i < outputs.size(); i++) fwrite(outputs[i], 1, sizes[i], stdout);
  for (auto& buffers : {inputs, outputs})
    for (char* buffer : buffers) free(buffer);
}
