// Just enough of CUDA to run a kernel on the CPU. A block's threads are coroutines, and a barrier hands over
// to the next one, so each thread runs as far ahead of the others as the kernel's barriers let it.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  __nv_bfloat16(float value) {
    unsigned wide;
    memcpy(&wide, &value, 4);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    unsigned wide = unsigned(bits) << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};
typedef _Float16 __half;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
static jmp_buf places[1024], caller;
static char stacks[1024][16384];
static void (*body)();
static void** arguments;
static int first_line;

static void thread_main();

static void barrier(int line) {
  unsigned me = threadIdx.x;
  if (me == 0) first_line = line;
  if (line != first_line) _longjmp(caller, 2);
  if (_setjmp(places[me])) return;
  threadIdx.x = (me + 1) % blockDim.x;
  _longjmp(places[threadIdx.x], 1);
}
#define __syncthreads() barrier(__LINE__)

template <typename V>
static V __shfl_xor_sync(unsigned, V value, int lanes) {
  static V slots[1024];
  slots[threadIdx.x] = value;
  barrier(-1);
  value = slots[threadIdx.x ^ lanes];
  barrier(-2);
  return value;
}

static ucontext_t starter;

static void thread_main() {
  if (!_setjmp(places[threadIdx.x])) setcontext(&starter);
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx.x = block;
    body();
    barrier(0);
  }
  _longjmp(caller, 1);
}

template <typename... P, size_t... I>
static void apply(void (*kernel)(P...), std::index_sequence<I...>) { kernel(*(P*)arguments[I]...); }

template <typename... P>
static int run(void (*kernel)(P...), int blocks, int threads, int count, void** values, int* sizes) {
  int expected[] = {sizeof(P)...};
  if (count != sizeof...(P) || memcmp(sizes, expected, sizeof expected)) return 1;
  static void (*current)(P...);
  current = kernel, arguments = values, gridDim.x = blocks, blockDim.x = threads;
  body = [] { apply(current, std::index_sequence_for<P...>()); };
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    ucontext_t thread;
    getcontext(&thread);
    thread.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&thread, thread_main, 0);
    swapcontext(&starter, &thread);
  }
  threadIdx.x = 0;
  int ended = _setjmp(caller);
  if (!ended) _longjmp(places[0], 1);
  return ended == 2 ? 2 : 0;
}

#define LAUNCHER(kernel) \
  extern "C" int launch_##kernel(int blocks, int threads, int count, void** values, int* sizes) { \
    return run(kernel, blocks, threads, count, values, sizes); \
  }

// DEFINES
