/* flashjit's version, for C and C++. The build and the Python package take theirs from here. */
#ifndef FLASHJIT_VERSION_H
#define FLASHJIT_VERSION_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */

#include "flashjit/export.h"

#define FLASHJIT_VERSION_MAJOR 0
#define FLASHJIT_VERSION_MINOR 2
#define FLASHJIT_VERSION_PATCH 0

#ifdef __cplusplus
extern "C" {
#endif

/* That of the library that is loaded, as "MAJOR.MINOR.PATCH". */
FLASHJIT_API const char* flashjit_version(void);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
