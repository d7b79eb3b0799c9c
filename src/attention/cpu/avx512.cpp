// The kernels for AVX-512.
#ifdef __x86_64__
#define INSTRIDE_ISA avx512
#define INSTRIDE_ISA_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]]
#define INSTRIDE_ISA_BYTES 64
#include "attention/cpu/kernels.hpp"
#endif
