#ifdef __x86_64__
#define NAME vnni
#define LANES 16
#define VNNI
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,prfchw"
#include "instantiate.h"
#endif
