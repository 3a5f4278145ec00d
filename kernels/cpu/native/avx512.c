#ifdef __x86_64__
#define NAME avx512
#define LANES 16
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,prfchw"
#include "instantiate.h"
#endif
