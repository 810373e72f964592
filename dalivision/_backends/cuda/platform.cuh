// All that differs between a GPU and the build for a CPU, which the tests run.
//
// Both are compiled without contraction, so a multiply-add is fused only where it is spelt `fmaf`. Only
// operations that IEEE 754 defines exactly are used, so both give the same bits.

typedef unsigned char u8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC__

#define OUTLINED __noinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // unrolling costs registers, of which a thread has only 64

// Ends the launch with an error that CUDA reports to every later call, so no result is ever read.
[[noreturn]] inline void fail() {
  __trap();
  __builtin_unreachable();
}

// Calls `run(thread)` on each thread of this block, and waits for all of them.
template <class Run> __forceinline__ void on_each_thread(i64, Run run) {
  run(int(threadIdx.x));
  __syncthreads();
}

// Adds one to the counter, and gives its old value to all threads of this block.
inline int next_ticket(int* counter) {
  __shared__ int ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counter, 1);
  __syncthreads();
  int own = ticket;
  __syncthreads();
  return own;
}

#else

#include <algorithm>
#include <cmath>
#include <cstring>

#define OUTLINED static
#define UNROLLED
#define ROLLED
using std::abs, std::max, std::min;

struct Failure {};
[[noreturn]] inline void fail() { throw Failure(); }

// In a scrambled order, so that work which depends on another thread's goes wrong here too.
// The threads from `busy` on have nothing to do.
template <class Run> inline void on_each_thread(i64 busy, Run run) {
  int count = int(min<i64>(busy, BLOCK_THREADS));
  for (int thread = count - 1; thread >= 0; thread -= 2) run(thread);
  for (int thread = count & 1; thread < count; thread += 2) run(thread);
}

inline int next_ticket(int* counter) { return (*counter)++; }
inline void atomicAdd(u32* at, u32 value) { *at += value; }
inline void atomicMin(int* at, int value) { *at = min(*at, value); }

#endif

#define KERNEL OUTLINED void

template <class To, class From> inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
