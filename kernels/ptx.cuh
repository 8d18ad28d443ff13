// Every instruction that plain CUDA C++ cannot spell. Toolkit headers would cost seconds of compile time.
#define FXP_DEVICE __device__ __forceinline__

namespace fxp {

extern __shared__ __align__(16) unsigned char shared_bytes[];
template <class T> FXP_DEVICE T* shared_at(int offset) { return reinterpret_cast<T*>(shared_bytes + offset); }

FXP_DEVICE float f16_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
FXP_DEVICE unsigned floats_to_f16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
FXP_DEVICE unsigned floats_to_bf16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

#if __CUDA_ARCH__ >= 890
#define FXP_ROUNDS_TO_FLOAT8
template <int MANTISSA> FXP_DEVICE unsigned char saturate_to_float8(float x) {
  unsigned short bits;
  if constexpr (MANTISSA == 2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(bits) : "f"(x));
  else asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

#define FXP_PACKED(type)                                                     \
  FXP_DEVICE unsigned fma_##type(unsigned a, unsigned b, unsigned c) {       \
    asm("fma.rn." #type " %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));      \
    return c;                                                                \
  }                                                                          \
  FXP_DEVICE unsigned max_##type(unsigned a, unsigned b) {                   \
    asm("max.NaN." #type " %0, %0, %1;" : "+r"(a) : "r"(b));                 \
    return a;                                                                \
  }                                                                          \
  FXP_DEVICE unsigned min_##type(unsigned a, unsigned b) {                   \
    asm("min.NaN." #type " %0, %0, %1;" : "+r"(a) : "r"(b));                 \
    return a;                                                                \
  }
FXP_PACKED(f16x2)
FXP_PACKED(bf16x2)

#define FXP_UNARY(name, instruction) \
  FXP_DEVICE float name(float a) { asm(instruction " %0, %0;" : "+f"(a)); return a; }
#define FXP_BINARY(name, instruction) \
  FXP_DEVICE float name(float a, float b) { asm(instruction " %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
FXP_UNARY(fast_exp2, "ex2.approx.ftz.f32")
FXP_UNARY(fast_log2, "lg2.approx.ftz.f32")
FXP_UNARY(fast_reciprocal, "rcp.approx.ftz.f32")
FXP_BINARY(fast_divide, "div.full.f32")
FXP_BINARY(maximum, "max.NaN.f32")
FXP_BINARY(minimum, "min.NaN.f32")

// The same number, but ptxas cannot tell. ptxas 13.0 merges integer minima, maxima and negations into instructions that
// give wrong results, and it finds them in any comparison that selects. So a program's integers are compared through this.
FXP_DEVICE int opaque(int x) { asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(x)); return x; }

template <class W> FXP_DEVICE void store_word(W* at, W word) { *at = word; }
// Written as an assignment, a 16-byte store is sometimes split.
FXP_DEVICE void store_word(uint4* at, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
}

FXP_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Global to shared memory, through neither registers nor L1.
FXP_DEVICE void copy_async(uint4* shared, const uint4* global, bool evict_first) {
  const unsigned to = __cvta_generic_to_shared(shared);
  if (evict_first) {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    // With a policy, ptxas 13.0 makes an illegal instruction of an address that is a sum with a uniform register.
    // The minimum changes nothing, but ends the sum.
    asm volatile("{ .reg .u32 to; min.u32 to, %0, 0xfffffff0; cp.async.cg.shared.global.L2::cache_hint [to], [%1], 16, %2; }"
                 ::"r"(to), "l"(global), "l"(policy) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  }
}
FXP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> FXP_DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// From sm_90 on, a kernel may start before the one before it has finished, and must touch no memory until this.
// Letting the next one start sooner still, with launch_dependents, makes some cluster kernels much slower.
FXP_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FXP_DEVICE void report_bad_index() { assert(false && "index out of range"); }

// The driver gives each cooperative launch a barrier word of its own, so nothing needs zeroing and launches may overlap.
FXP_DEVICE void grid_sync() {
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned high, low, before, now;
    asm("mov.u32 %0, %%envreg1;" : "=r"(high));
    asm("mov.u32 %0, %%envreg2;" : "=r"(low));
    const unsigned long long barrier = ((unsigned long long)high << 32 | low) + 4;
    // The steps add up to 2^31, so the last block to arrive flips the top bit.
    const unsigned step = blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(barrier), "r"(step) : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(barrier) : "memory");
    } while (((before ^ now) >> 31) == 0);
  }
  __syncthreads();
}

#if __CUDA_ARCH__ >= 900
FXP_DEVICE void cluster_announce() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FXP_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
FXP_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
template <class T> FXP_DEVICE T* in_block(T* shared, unsigned rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
#endif

}  // namespace fxp
