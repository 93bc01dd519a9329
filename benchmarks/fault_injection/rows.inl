// For the kernels in backward/, on either device. Each writes one row of the gradient of x, and
// after it that row's terms of the gain's gradient.
#define dy w
#define gain b
#ifdef __CUDACC__
#define ROW_FUNCTION __device__
#define RUN_ROWS                                                         \
  __global__ void kernel(PARAMETERS) { row(ARGUMENTS, blockIdx.x); }     \
  void run(PARAMETERS) { kernel<<<rows, 1>>>(ARGUMENTS); }
#else
#define ROW_FUNCTION
#define RUN_ROWS void run(PARAMETERS) { for (int i = 0; i < rows; ++i) row(ARGUMENTS, i); }
#endif
