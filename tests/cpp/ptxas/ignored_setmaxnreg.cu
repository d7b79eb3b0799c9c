// Must be refused: without launch bounds, ptxas cannot tell how many registers there are to free.
__global__ void ignored_setmaxnreg(float* out) {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
  *out = 1;
}
