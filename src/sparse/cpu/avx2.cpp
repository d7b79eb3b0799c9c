// The kernels for AVX2 with FMA.
#ifdef __x86_64__
#define INSTRIDE_AVX2
#include "sparse/cpu/kernels.hpp"
#endif
