// Arithmetic and accumulation in fp16 and bf16, two lanes to an instruction.
namespace fxp {

// Sums and products are FMAs, which round once, because sm_80 has no other bf16 arithmetic.
template <class T> struct Pair {
  unsigned bits;
  static FXP_DEVICE Pair of(T low, T high) { return {(unsigned)high.bits << 16 | low.bits}; }
  static FXP_DEVICE Pair both(float x) { return {T::narrow_pair(x, x)}; }
  static FXP_DEVICE Pair one() { return {T::one * 0x10001u}; }
  FXP_DEVICE T half_at(int l) const { return {(unsigned short)(bits >> l % 2 * 16)}; }

  static FXP_DEVICE Pair fma(Pair a, Pair b, Pair c) {
    return {is_same<T, half> ? fma_f16x2(a.bits, b.bits, c.bits) : fma_bf16x2(a.bits, b.bits, c.bits)};
  }
  static FXP_DEVICE Pair neg(Pair a) { return {a.bits ^ 0x80008000u}; }
  static FXP_DEVICE Pair add(Pair a, Pair b) { return fma(a, one(), b); }
  static FXP_DEVICE Pair sub(Pair a, Pair b) { return fma(b, neg(one()), a); }
  static FXP_DEVICE Pair mul(Pair a, Pair b) { return fma(a, b, neg({0})); }
  static FXP_DEVICE Pair maximum(Pair a, Pair b) {
    return {is_same<T, half> ? max_f16x2(a.bits, b.bits) : max_bf16x2(a.bits, b.bits)};
  }
  static FXP_DEVICE Pair minimum(Pair a, Pair b) {
    return {is_same<T, half> ? min_f16x2(a.bits, b.bits) : min_bf16x2(a.bits, b.bits)};
  }
};

template <class T, int N> FXP_DEVICE Pair<T> pair_at(const Vec<T, N>& x, int l) {
  return Pair<T>::of(x[l], x[l + 1 < N ? l + 1 : l]);
}

template <auto OPERATOR, class T, int N, class... V> FXP_DEVICE Vec<T, N> packed(const Vec<T, N>& x, const V&... more) {
  Vec<T, N> y;
  FXP_EACH_PAIR(N) {
    const Pair<T> both = OPERATOR(pair_at(x, l), pair_at(more, l)...);
    y[l] = both.half_at(0);
    if (l + 1 < N) y[l + 1] = both.half_at(1);
  }
  return y;
}

// Two sums side by side, or two running moments over equally many elements. A lone state has the same in both.
template <class T> struct PairSum {
  Pair<T> total;
  static FXP_DEVICE PairSum of(Pair<T> x) { return {x}; }
  FXP_DEVICE void merge(PairSum other) { total = Pair<T>::add(total, other.total); }
  FXP_DEVICE Sum<T> lane(int l) const { return {total.half_at(l)}; }
};

// The count is an integer, and the variance stands in for the sum of squares: either would overflow in half.
template <class T> struct PairWelford {
  using P = Pair<T>;
  unsigned count;
  P mean, variance;
  static FXP_DEVICE PairWelford of(P x) { return {1, x, P::sub(x, x)}; }
  FXP_DEVICE void merge(PairWelford other) {
    if (other.count == 0) return;
    if (count == 0) return void(*this = other);
    const float share = other.count * inverse_count(float(count + other.count));
    const P theirs = P::both(share), delta = P::sub(other.mean, mean);
    mean = P::fma(delta, theirs, mean);
    variance = P::fma(P::sub(other.variance, variance), theirs, variance);
    variance = P::fma(P::mul(delta, theirs), P::mul(delta, P::both(1 - share)), variance);
    count += other.count;
  }
  FXP_DEVICE Welford<T> lane(int l) const { return {count, mean.half_at(l), variance.half_at(l)}; }
};

// Merges equals with equals, FAN_IN at a time: a long serial sum in half would stop growing.
template <class S> struct Cascade {
  static constexpr int LEVELS = 5, FAN_IN = 4;
  S level[LEVELS] = {};
  unsigned added = 0;
  FXP_DEVICE void add(S state) {
    level[0].merge(state);
    unsigned carries = ++added;
    FXP_EACH(LEVELS - 1) {
      if (carries % FAN_IN) return;
      level[l + 1].merge(level[l]), level[l] = {}, carries /= FAN_IN;
    }
  }
  FXP_DEVICE S result() const {
    S total = level[0];
    FXP_EACH(LEVELS - 1) total.merge(level[l + 1]);
    return total;
  }
};

template <class S, class T, int N> struct EachLaneInHalf {
  Cascade<S> pairs[(N + 1) / 2];
  FXP_DEVICE void add(const Vec<T, N>& x) { FXP_EACH_PAIR(N) pairs[l / 2].add(S::of(pair_at(x, l))); }
  FXP_DEVICE auto result(int l) const { return pairs[l / 2].result().lane(l); }
};

template <class S, class R, class T, int N> struct AllLanesInHalf {
  Cascade<S> whole;
  R edges = R::identity();
  FXP_DEVICE void add(Lanes lanes, const Vec<T, N>& x) {
    if constexpr (N == 1) {
      whole.add(S::of(pair_at(x, 0)));
    } else if (lanes == EVERY_LANE<N>) {
      whole.add(tree<0, N>(x));
    } else {
      FXP_EACH(N) if (has_lane(lanes, l)) edges.merge(R::of(x[l]));
    }
  }
  template <int FIRST, int LANES> static FXP_DEVICE S tree(const Vec<T, N>& x) {
    if constexpr (LANES == 2) {
      return S::of(pair_at(x, FIRST));
    } else {
      S left = tree<FIRST, LANES / 2>(x);
      left.merge(tree<FIRST + LANES / 2, LANES / 2>(x));
      return left;
    }
  }
  FXP_DEVICE R result() const {
    const S both = whole.result();
    R total = both.lane(0);
    if (N > 1) total.merge(both.lane(1));
    total.merge(edges);
    return total;
  }
};

#define FXP_HALF_REDUCERS(T)                                                                            \
  template <> struct Sum<T> {                                                                           \
    T value;                                                                                            \
    static FXP_DEVICE Sum identity() { return {}; }                                                     \
    static FXP_DEVICE Sum of(T x) { return {x}; }                                                       \
    FXP_DEVICE void merge(Sum other) { value = Pair<T>::add({value.bits}, {other.value.bits}).half_at(0); } \
  };                                                                                                    \
  template <> struct Welford<T> {                                                                       \
    unsigned count;                                                                                     \
    T mean, spread;                                                                                     \
    static FXP_DEVICE Welford identity() { return {}; }                                                 \
    static FXP_DEVICE Welford of(T x) { return PairWelford<T>::of({x.bits}).lane(0); }                  \
    FXP_DEVICE void merge(Welford other) {                                                              \
      PairWelford<T> pair{count, {mean.bits}, {spread.bits}};                                           \
      pair.merge({other.count, {other.mean.bits}, {other.spread.bits}});                                \
      *this = pair.lane(0);                                                                             \
    }                                                                                                   \
    FXP_DEVICE T variance() const { return spread; }                                                    \
  };                                                                                                    \
  template <int N> struct EachLane<Sum<T>, N> : EachLaneInHalf<PairSum<T>, T, N> {};                    \
  template <int N> struct EachLane<Welford<T>, N> : EachLaneInHalf<PairWelford<T>, T, N> {};            \
  template <int N> struct AllLanes<Sum<T>, N> : AllLanesInHalf<PairSum<T>, Sum<T>, T, N> {};            \
  template <int N> struct AllLanes<Welford<T>, N> : AllLanesInHalf<PairWelford<T>, Welford<T>, T, N> {};
FXP_HALF_REDUCERS(half)
FXP_HALF_REDUCERS(bfloat16)

}  // namespace fxp
