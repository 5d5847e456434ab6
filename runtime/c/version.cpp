#include "flashjit/version.h"

// In two steps, so that the arguments are expanded before they are quoted.
#define QUOTED(major, minor, patch) #major "." #minor "." #patch
#define DOTTED(major, minor, patch) QUOTED(major, minor, patch)

const char* flashjit_version(void) {
  return DOTTED(FLASHJIT_VERSION_MAJOR, FLASHJIT_VERSION_MINOR, FLASHJIT_VERSION_PATCH);
}
