// For compilers without libFuzzer: `seeded COUNT FILE...` tries the same COUNT mutations of each file every time.
// Prints how many ended in each status.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <random>
#include <vector>

#include "arm/runtime/arm_aot.h"

extern "C" arm_aot_status arm_aot_fuzz(const uint8_t* data, size_t size);

static void mutate(std::vector<uint8_t>& file, std::mt19937& random) {
  static const uint32_t kEdges[] = {0, 1, 2, 4, 16, 255, 0xFFFF, 0x10000, 0x40000000, 0x7FFFFFFF, 0x80000000, ~3u, ~0u};
  if (file.size() < 8) return;
  uint8_t* const at = &file[random() % (file.size() / 4) * 4];
  uint32_t word;
  memcpy(&word, at, 4);
  switch (random() % 16) {
    case 0: return file.resize(random() % file.size());
    case 1 ... 4: word = kEdges[random() % (sizeof kEdges / 4)]; break;
    case 5 ... 8: word ^= 1u << random() % 32; break;
    case 9 ... 11: word += random() % 9 - 4; break;
    case 12 ... 13: word += (random() % 33 - 16) * 4; break;
    default: memcpy(&word, &file[random() % (file.size() / 4) * 4], 4);
  }
  memcpy(at, &word, 4);
}

int main(int count, char** arguments) {
  int counts[ARM_AOT_CACHE_FULL + 1] = {};
  for (int i = 2; i < count; ++i) {
    FILE* stream = fopen(arguments[i], "rb");
    if (!stream) return perror(arguments[i]), 2;
    std::vector<uint8_t> seed(1 << 20);
    seed.resize(fread(seed.data(), 1, seed.size(), stream));
    fclose(stream);
    if (arm_aot_fuzz(seed.data(), seed.size())) return printf("%s does not load as it is\n", arguments[i]), 2;
    std::mt19937 random(i);
    for (int left = atoi(arguments[1]); left > 0; --left) {
      std::vector<uint8_t> file = seed;
      for (int changes = 1 + random() % 3; changes--;) mutate(file, random);
      ++counts[arm_aot_fuzz(file.data(), file.size())];
    }
  }
  for (int ended : counts) printf("%d ", ended);
}
