// The kernels for AVX-512.
#ifdef __x86_64__
#define INSTRIDE_AVX512
#include "sparse/cpu/kernels.hpp"
#endif
