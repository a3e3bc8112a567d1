// For a GPU, every .cu file is compiled after this, once for each choice of:
//   T   the type that arrays are stored in
//   W   the wide type that they are computed in
//   G   the type of a gradient buffer: T, or W with --amp_master_grad
// A block has a multiple of 32 threads. No kernel uses atomics, so results repeat from run to run.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
typedef MPAR_T T;
typedef MPAR_W W;
typedef MPAR_G G;
typedef long long Int;

// A kernel gives each block one row, and the block's threads stride along it. The second form names what the
// loop accumulates, as OpenMP spells it, for the CPU's sake.
#define ALONG_ROW(i, width) for (Int i = threadIdx.x; i < (width); i += blockDim.x)
#define REDUCING_ROW(i, width, ...) ALONG_ROW(i, width)

#define LOWEST ((W)-3e38f)

// The sum or the largest of the block's values, for all its threads.
template <bool LARGEST>
__device__ W across_block(W value) {
  __shared__ W of_warp[32];
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    W other = __shfl_xor_sync(0xffffffffu, value, lanes);
    value = LARGEST ? (other > value ? other : value) : value + other;
  }
  __syncthreads();  // an earlier call may still be reading of_warp
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp)
    value = LARGEST ? (of_warp[warp] > value ? of_warp[warp] : value) : value + of_warp[warp];
  return value;
}

__device__ inline W block_sum(W value) { return across_block<false>(value); }
__device__ inline W block_max(W value) { return across_block<true>(value); }
__device__ inline W square_root(W x) { return sqrt(x); }
__device__ inline W exponential(W x) { return exp(x); }
__device__ inline W sigmoid(W x) { return 1 / (1 + exp(-x)); }
__device__ inline W normal_cdf(W x) { return erfc(-x * (W)0.7071067811865476) / 2; }
