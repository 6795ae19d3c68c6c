// On a Cortex-M it needs libgcc's division and floating point. On the host it has a fault for each sanitizer.
#include <stdint.h>

#if __STDC_HOSTED__
#include <string>
#include <vector>

int main(int argc, char** argv) {
  std::vector<int> one(1, INT32_MAX - 1);
  std::string fault = argv[1];
  return fault == "overflow" ? one[0] + argc : fault == "overrun" ? one.data()[argc - 1] : 0;
}
#else
extern "C" int64_t _start(int64_t a, int32_t b, double c) { return a / b + c / b; }
#endif
