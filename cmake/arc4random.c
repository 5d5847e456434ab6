// The static C++ library and LLVM call this if the building machine's glibc has it, which is from
// 2.36 on. With its own, the wheel also loads on Ubuntu 22.04 and RHEL 9.
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>

__attribute__((visibility("hidden"))) uint32_t arc4random(void) {
  uint32_t bits = 0;
  if (getentropy(&bits, sizeof bits) != 0) abort();  // as glibc's does
  return bits;
}
