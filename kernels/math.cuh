// Scalar operators whose meaning in PyTorch differs from C's.
namespace fxp {

FXP_DEVICE int64 opaque(int64 x) { return (x & ~0xffffffffll) | (unsigned)opaque((int)x); }
template <class T> FXP_DEVICE T maximum(T a, T b) { return opaque(a) > b ? a : b; }
template <class T> FXP_DEVICE T minimum(T a, T b) { return opaque(a) < b ? a : b; }
FXP_DEVICE double maximum(double a, double b) { return a > b || a != a ? a : b; }
FXP_DEVICE double minimum(double a, double b) { return a < b || a != a ? a : b; }
FXP_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
FXP_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
template <class T> FXP_DEVICE T invert(T a) { return ~a; }
FXP_DEVICE bool invert(bool a) { return !a; }

// For results that are rounded to half. Near zero, where the formulas would cancel, a series takes over.
FXP_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.4426950408889634f); }
FXP_DEVICE float fast_expm1(float x) { return fabsf(x) < 0.06f ? x * (1 + x * (0.5f + x * (1 / 6.f))) : fast_exp(x) - 1; }
FXP_DEVICE float fast_log1p(float x) {
  return fabsf(x) < 0.03f ? x * (1 - x * (0.5f - x * (1 / 3.f))) : fast_log2(1 + x) * 0.6931471805599453f;
}
FXP_DEVICE float fast_tanh(float x) {
  return fabsf(x) < 0.06f ? x * (1 - x * x * (1 / 3.f)) : 1 - 2 * fast_reciprocal(fast_exp2(x * 2.8853900817779268f) + 1);
}

// An unused lane may hold a zero divisor.
template <class T> FXP_DEVICE T truncated_quotient(T a, T b) { return b == 0 ? -1 : a / b; }
template <class T> FXP_DEVICE T truncated_remainder(T a, T b) { return b == 0 ? a : a % b; }

template <class T> FXP_DEVICE T remainder(T a, T b) {
  T rest;
  if constexpr (is_float<T>) rest = ::fmod(a, b);
  else rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> FXP_DEVICE T floor_divide(T a, T b) {
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    // Taking the remainder off first keeps a quotient just under a whole number from rounding up to it.
    const T rest = ::fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (b < 0) != (rest < 0));
    if (quotient == 0) return ::copysign(T(0), a / b);
    const T whole = ::floor(quotient);
    return whole + (quotient - whole > T(0.5));
  } else {
    return truncated_quotient(a, b) - (truncated_remainder(a, b) != 0 && (a < 0) != (b < 0));
  }
}

template <class T> FXP_DEVICE T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == T(-1) ? (exponent & 1 ? -1 : 1) : 0;
  unsigned long long result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return result;
}

template <class T> FXP_DEVICE bool shifts_out(T n) { return n < 0 || n >= (T)(8 * sizeof(T)); }
template <class T> FXP_DEVICE T bitwise_left_shift(T a, T n) { return shifts_out(n) ? 0 : (unsigned long long)a << n; }
template <class T> FXP_DEVICE T bitwise_right_shift(T a, T n) { return shifts_out(n) ? -(a < 0) : a >> n; }

// Index arithmetic: the divisor is positive.
struct Divisor { int64 reciprocal; };  // a shift, and below it a multiplier
FXP_DEVICE int quotient(int a, int b) { return (unsigned)a / (unsigned)b; }
FXP_DEVICE int quotient(int a, Divisor b) { return (unsigned long long)(unsigned)a * (unsigned)b.reciprocal >> (b.reciprocal >> 32); }
FXP_DEVICE int64 quotient(int64 a, int64 b) { return (unsigned long long)a / (unsigned long long)b; }
template <class I, class D> FXP_DEVICE I floor_quotient(I a, D b) { return a < 0 ? ~quotient(~a, b) : quotient(a, b); }

// The kernel reports a bad index last. A branch here would keep the loads around it apart.
FXP_DEVICE int64 checked_index(int64 index, int64 extent, bool used, bool& out_of_range) {
  const bool valid = (unsigned long long)index < (unsigned long long)extent;
  out_of_range |= used & !valid;
  return valid ? index : 0;
}

}  // namespace fxp
