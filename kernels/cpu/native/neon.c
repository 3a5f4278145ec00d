#include "kernels.h"
#ifdef HAS_NEON
#define NAME neon
#define LANES 4
#define NEON
#ifndef __ARM_FEATURE_DOTPROD
#define TARGET "arch=armv8.2-a+dotprod"
#endif
#include "instantiate.h"
#endif
