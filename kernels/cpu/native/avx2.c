#ifdef __x86_64__
#define NAME avx2
#define LANES 8
#define TARGET "avx2,fma,f16c,prfchw"
#include "instantiate.h"
#endif
