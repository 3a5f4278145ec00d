/* Compiles the kernels as NAME_kernels, for vectors of LANES lanes and the processor features in TARGET. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target features)
#endif

#if defined(NEON)
#include <arm_neon.h>
#elif defined(TARGET)
#include <immintrin.h>
#endif
#ifdef TARGET
BEGIN_TARGET(TARGET)
#endif

#include "simd.h"

#include "panels.h"

#include "tiles.h"

#include "attention.h"
#include "multiply.h"
#include "pack.h"
#include "pointwise.h"
#include "recurrence.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

#define EXPORT_AS(name) \
    const Kernels name##_kernels = {#name, pack, read_rows, multiply, attend, add_norm, gate, \
                                    causal_conv, delta_rule, sweep}
#define EXPORT(name) EXPORT_AS(name)
EXPORT(NAME);
