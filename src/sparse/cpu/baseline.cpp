// The kernels for whatever the compiler targets by default, such as SSE2 or NEON.
#include "sparse/cpu/kernels.hpp"
