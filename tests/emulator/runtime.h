// Runs generated CUDA on the CPU. It stands in for kernels/ptx.cuh and CUDA's builtins; each thread is a fiber.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define __CUDA_ARCH__ 900
#define FXP_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;

extern "C" {
void emulator_sync(int level, bool arrive, bool wait);  // 0 warp, 1 block, 2 cluster, 3 grid
unsigned emulator_shuffle(unsigned word, unsigned lane);
unsigned char* emulator_shared(int rank);  // -1 is the thread's own block
void emulator_check(const void* at, int bytes);
void emulator_copy(void* to, const void* from, int bytes);  // no bytes: a commit
void emulator_await(int pending);
void emulator_fail(const char* why);
}

inline void __syncthreads() { emulator_sync(1, true, true); }
inline unsigned __shfl_xor_sync(unsigned, unsigned word, int mask) { return emulator_shuffle(word, threadIdx.x % 32 ^ mask); }
inline unsigned __shfl_sync(unsigned, unsigned word, int lane, int width) {
  return emulator_shuffle(word, threadIdx.x % 32 / width * width + lane);
}
template <class W> W __ldg(const W* at) { emulator_check(at, sizeof(W)); return *at; }
template <class W> W __ldcs(const W* at) { return __ldg(at); }
template <class W> void store_word(W* at, W word) { emulator_check(at, sizeof(W)); *at = word; }
template <class W> void __stcs(W* at, W word) { store_word(at, word); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline void __builtin_assume(bool holds) { if (!holds) emulator_fail("a false assumption"); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (int step = 0; step < 60; ++step) x -= (erf(x) - y) * exp(x * x) * sqrt(M_PI) / 2;
  return x;
}
inline float erfinvf(float y) { return erfinv(y); }

namespace fxp {

template <class T> T* shared_at(int offset) { return (T*)(emulator_shared(-1) + offset); }
template <class T> T* in_block(T* at, unsigned rank) { return (T*)(emulator_shared(rank) + ((unsigned char*)at - emulator_shared(-1))); }
inline void grid_sync() { emulator_sync(3, true, true); }
inline void cluster_arrive() { emulator_sync(2, true, false); }
inline void cluster_announce() { cluster_arrive(); }
inline void cluster_wait() { emulator_sync(2, false, true); }
inline void await_earlier_kernels() {}
inline void prefetch(const void* at) { emulator_check(at, 1); }
inline void copy_async(void* to, const void* from, bool) { emulator_check(from, 16), emulator_copy(to, from, 16); }
inline void commit_copies() { emulator_copy(nullptr, nullptr, 0); }
template <int PENDING> void await_copies() { emulator_await(PENDING); }
inline void report_bad_index() { emulator_fail("index out of range"); }

inline int opaque(int x) { return x; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_divide(float a, float b) { return a / b; }
inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }

inline float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline float bf16_to_float(unsigned short bits) { return __uint_as_float(bits << 16); }
inline unsigned to_f16(double x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline unsigned to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#define EMULATE_PAIRS(type)                                                                                        \
  inline unsigned floats_to_##type##x2(float low, float high) { return to_##type(high) << 16 | to_##type(low); }  \
  template <class F> unsigned each_##type(F f, unsigned a, unsigned b, unsigned c) {                               \
    auto at = [&](int n) { return to_##type(f(type##_to_float(a >> n), type##_to_float(b >> n), type##_to_float(c >> n))); }; \
    return at(16) << 16 | at(0);                                                                                   \
  }                                                                                                                \
  inline unsigned fma_##type##x2(unsigned a, unsigned b, unsigned c) {                                             \
    return each_##type([](double x, double y, double z) { return x * y + z; }, a, b, c);                           \
  }                                                                                                                \
  inline unsigned max_##type##x2(unsigned a, unsigned b) {                                                         \
    return each_##type([](float x, float y, float) { return maximum(x, y); }, a, b, 0);                            \
  }                                                                                                                \
  inline unsigned min_##type##x2(unsigned a, unsigned b) {                                                         \
    return each_##type([](float x, float y, float) { return minimum(x, y); }, a, b, 0);                            \
  }
EMULATE_PAIRS(f16)
EMULATE_PAIRS(bf16)

}  // namespace fxp
