// The kernels for AVX2 with FMA.
#ifdef __x86_64__
#define INSTRIDE_ISA avx2
#define INSTRIDE_ISA_TARGET [[gnu::target("avx2,fma")]]
#define INSTRIDE_ISA_BYTES 32
#include "attention/cpu/kernels.hpp"
#endif
