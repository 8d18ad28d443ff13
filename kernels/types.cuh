// The narrow floating-point types, and casts that round as eager PyTorch does.
#define FXP_EACH(n) _Pragma("unroll") for (int l = 0; l < n; ++l)
#define FXP_EACH_PAIR(n) _Pragma("unroll") for (int l = 0; l < n; l += 2)

namespace fxp {

using int64 = long long;
template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class To, class From> FXP_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct half {
  unsigned short bits;
  static constexpr unsigned short one = 0x3c00;
  FXP_DEVICE float widen() const { return f16_to_float(bits); }
  static FXP_DEVICE unsigned narrow_pair(float low, float high) { return floats_to_f16x2(low, high); }
  static FXP_DEVICE half narrow(float x) { return {(unsigned short)narrow_pair(x, 0.f)}; }
};

struct bfloat16 {
  unsigned short bits;
  static constexpr unsigned short one = 0x3f80;
  FXP_DEVICE float widen() const { return __uint_as_float((unsigned)bits << 16); }
  static FXP_DEVICE unsigned narrow_pair(float low, float high) { return floats_to_bf16x2(low, high); }
  static FXP_DEVICE bfloat16 narrow(float x) { return {(unsigned short)narrow_pair(x, 0.f)}; }
};

// `TOO_LARGE` is the encoding that an overflow gets.
template <int MANTISSA, unsigned LARGEST, unsigned TOO_LARGE> struct float8 {
  unsigned char bits;
  static constexpr int BIAS = (1 << (6 - MANTISSA)) - 1, DROPPED = 23 - MANTISSA;

  FXP_DEVICE float widen() const {
    if constexpr (MANTISSA == 2) return f16_to_float(bits << 8);
    const float x = f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
    return (bits & 0x7f) > LARGEST ? __uint_as_float(0x7fc00000) : x;
  }
  static FXP_DEVICE float8 narrow(float x) {
#ifdef FXP_ROUNDS_TO_FLOAT8
    // Halfway from the largest number to the next encoding, and a tie goes to the even one.
    const unsigned overflow = ((127 - BIAS) << 23) + ((2 * LARGEST + 1) << (DROPPED - 1)) + (LARGEST % 2 == 0);
    const unsigned past_largest = fabsf(x) >= __uint_as_float(overflow) ? TOO_LARGE - LARGEST : 0;
    return {(unsigned char)(saturate_to_float8<MANTISSA>(x) + past_largest)};
#else
    const unsigned magnitude = __float_as_uint(x) & 0x7fffffff;
    // Adding a float whose last place is the smallest denormal makes the adder do the rounding.
    const unsigned anchor = (127 - BIAS + DROPPED + 1) << 23;
    const unsigned denormal = __float_as_uint(__uint_as_float(magnitude) + __uint_as_float(anchor)) - anchor;
    const unsigned to_even = (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
    const unsigned normal = (magnitude - ((127 - BIAS) << 23) + to_even) >> DROPPED;
    const unsigned code = magnitude < (128 - BIAS) << 23 ? denormal : normal > LARGEST ? TOO_LARGE : normal;
    return {(unsigned char)((x != x ? 0x7f : code) | (__float_as_uint(x) >> 24 & 0x80))};
#endif
  }
};
using e4m3 = float8<3, 0x7e, 0x7f>;
using e4m3_saturating = float8<3, 0x7e, 0x7e>;
using e5m2 = float8<2, 0x7b, 0x7c>;

// A denormal float rounds up from the fraction `DENORMAL_TIE`.
template <unsigned DENORMAL_TIE> struct exponent8 {
  unsigned char bits;
  FXP_DEVICE float widen() const { return __uint_as_float(bits == 0 ? 0x400000 : bits == 255 ? 0x7fc00000 : bits << 23); }
  static FXP_DEVICE exponent8 narrow(float x) {
    const unsigned exponent = __float_as_uint(x) >> 23 & 255, fraction = __float_as_uint(x) & 0x7fffff;
    return {(unsigned char)(exponent + (exponent != 255 && fraction >= (exponent ? 0x400000 : DENORMAL_TIE)))};
  }
};
using e8m0 = exponent8<0x600000>;
using e8m0_rounding_up = exponent8<0x400001>;

template <class T, class = void> constexpr bool is_narrow = false;
template <class T> constexpr bool is_narrow<T, decltype(void(T::narrow(0.f)))> = true;
template <class T> constexpr bool is_half = is_same<T, half> || is_same<T, bfloat16>;
template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;

template <class To, class From> FXP_DEVICE To cast(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow<From>) return cast<To>(x.widen());
  else if constexpr (is_narrow<To>) return To::narrow((float)x);
  else if constexpr (is_float<From> && is_same<To, unsigned char>) return (To)(int64)x;
  else return (To)x;
}

}  // namespace fxp
