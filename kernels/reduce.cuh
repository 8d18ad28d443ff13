// Reducers, each thread's accumulators, and the steps that combine threads. Every order is fixed, so results repeat.
namespace fxp {

template <class T> FXP_DEVICE T highest() {
  if constexpr (is_float<T>) return __uint_as_float(0x7f800000);
  else if constexpr (T(-1) > 0) return T(-1);
  else return T((1ull << (8 * sizeof(T) - 1)) - 1);
}
template <class T> FXP_DEVICE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return invert(highest<T>());
}

#define FXP_REDUCER(Name, start, merged)                   \
  template <class T> struct Name {                         \
    T value;                                               \
    static FXP_DEVICE Name identity() { return {start}; }  \
    static FXP_DEVICE Name of(T x) { return {x}; }         \
    FXP_DEVICE void merge(Name other) { value = merged; }  \
  };
FXP_REDUCER(Sum, T(0), value + other.value)
FXP_REDUCER(Product, T(1), value * other.value)
FXP_REDUCER(Max, lowest<T>(), maximum(value, other.value))
FXP_REDUCER(Min, highest<T>(), minimum(value, other.value))

// NaN beats any number, and the first position wins a tie.
template <class T, class P, bool LARGEST> struct ArgExtreme {
  T value;
  P position;
  static FXP_DEVICE ArgExtreme identity() { return {LARGEST ? lowest<T>() : highest<T>(), highest<P>()}; }
  static FXP_DEVICE ArgExtreme of(T x, P position) { return {x, position}; }
  FXP_DEVICE void merge(ArgExtreme other) {
    const bool better = LARGEST ? other.value > value : other.value < value, earlier = other.position < position;
    const bool nan = value != value, other_nan = other.value != other.value;
    if (better | (other_nan & (earlier | !nan)) | ((other.value == value) & earlier)) *this = other;
  }
};
template <class T, class P> using ArgMax = ArgExtreme<T, P, true>;
template <class T, class P> using ArgMin = ArgExtreme<T, P, false>;

FXP_DEVICE float inverse_count(float n) { return fast_reciprocal(n); }
FXP_DEVICE double inverse_count(double n) { return 1 / n; }

template <class T> struct Welford {
  T count, mean, squares;  // the sum of squared distances from the mean
  static FXP_DEVICE Welford identity() { return {0, 0, 0}; }
  static FXP_DEVICE Welford of(T x) { return {1, x, x - x}; }
  FXP_DEVICE void merge(Welford other) {
    const T total = count + other.count, delta = other.mean - mean;
    // Exactly 1 where there is nothing yet, or a large mean would arrive with a large error.
    const T share = count == 0 ? 1 : other.count * inverse_count(total);
    mean += delta * share;
    squares += other.squares + delta * (share * count) * delta;
    count = total;
  }
  FXP_DEVICE T variance() const { return squares / count; }
};

FXP_DEVICE float exp_of_negative(float x) { return fast_exp(x); }
FXP_DEVICE double exp_of_negative(double x) { return ::exp(x); }

// The maximum, and the sum of exp(x - maximum), in one pass. Large terms have small exponents, so the fast exp is exact enough.
template <class T> struct ExpSum {
  T value, sum;
  static FXP_DEVICE ExpSum identity() { return {lowest<T>(), 0}; }
  static FXP_DEVICE ExpSum of(T x) { return {x, 1}; }
  FXP_DEVICE void merge(ExpSum other) {
    const bool rises = other.value > value;
    const T scale = other.value == value ? 1 : exp_of_negative(-::fabs(other.value - value));
    sum = rises ? sum * scale + other.sum : other.sum * scale + sum;
    value = maximum(value, other.value);
  }
  // Callers scale it by exp(maximum - shift), so any finite number serves under an infinite maximum.
  FXP_DEVICE T total() const { return isinf(value) ? 1 : sum; }
};

// An element's term of that sum. Finite numbers may yet follow a maximum of -inf, so it must not give NaN.
template <class T> FXP_DEVICE T term_under(T top, T x) { return exp_of_negative(x - (top == lowest<T>() ? 0 : top)); }

// One result for all the lanes of every vector added.
template <class R, int N> struct AllLanes {
  R total = R::identity();
  template <class... V> FXP_DEVICE void add(Lanes lanes, const V&... x) {
    R sum = has_lane(lanes, 0) ? R::of(x[0]...) : R::identity();
    FXP_EACH(N) if (l > 0 && has_lane(lanes, l)) sum.merge(R::of(x[l]...));
    total.merge(sum);
  }
  FXP_DEVICE R result() const { return total; }
};

template <class T, int N> struct AllLanesWelford {
  Welford<T> total = Welford<T>::identity();
  // Two passes over the vector cost less than a Welford step for each lane.
  FXP_DEVICE void add(Lanes lanes, const Vec<T, N>& x) {
    const T count = __popc(lanes);
    T sum = -0., squares = 0;
    FXP_EACH(N) if (has_lane(lanes, l)) sum += x[l];
    const T share = lanes == EVERY_LANE<N> ? T(1. / N) : inverse_count(count);
    T mean = sum * share;
    if (lanes != EVERY_LANE<N>) mean += ::fma(-mean, count, sum) * share;  // now exact, if the lanes are equal
    FXP_EACH(N) if (has_lane(lanes, l)) squares += (x[l] - mean) * (x[l] - mean);
    total.merge({count, mean, squares});
  }
  FXP_DEVICE Welford<T> result() const { return total; }
};
template <int N> struct AllLanes<Welford<float>, N> : AllLanesWelford<float, N> {};
template <int N> struct AllLanes<Welford<double>, N> : AllLanesWelford<double, N> {};

template <class T, int N> struct AllLanes<ExpSum<T>, N> {
  ExpSum<T> total = ExpSum<T>::identity();
  FXP_DEVICE void add(Lanes lanes, const Vec<T, N>& x) {
    T top = total.value, sum = -0.;
    FXP_EACH(N) if (has_lane(lanes, l)) top = maximum(top, x[l]);
    FXP_EACH(N) if (has_lane(lanes, l)) sum += term_under(top, x[l]);
    total = {top, total.sum * term_under(top, total.value) + sum};
  }
  FXP_DEVICE ExpSum<T> result() const { return total; }
};

// One result for each lane.
template <class R, int N> struct EachLane {
  Vec<R, N> totals = spread<N>(R::identity());
  template <class... V> FXP_DEVICE void add(const V&... x) { FXP_EACH(N) totals[l].merge(R::of(x[l]...)); }
  FXP_DEVICE R result(int l) const { return totals[l]; }
};

template <class T, int N> struct EachLaneWelford {
  T count = 0;
  Vec<T, N> mean{}, squares{};
  FXP_DEVICE void add(const Vec<T, N>& x) {
    const T share = inverse_count(++count);
    FXP_EACH(N) {
      const T delta = x[l] - mean[l];
      mean[l] += delta * share;
      squares[l] += delta * (x[l] - mean[l]);
    }
  }
  FXP_DEVICE Welford<T> result(int l) const { return {count, mean[l], squares[l]}; }
};
template <int N> struct EachLane<Welford<float>, N> : EachLaneWelford<float, N> {};
template <int N> struct EachLane<Welford<double>, N> : EachLaneWelford<double, N> {};

// In whole words: lane by lane, a warp's stores would collide in the banks or fill sectors piecemeal.
template <class R, int N> FXP_DEVICE void store_results(R* at, const EachLane<R, N>& lanes) {
  constexpr int BYTES = sizeof(R) * N;
  using W = Word<(BYTES & -BYTES)>;
  Vec<R, N> results;
  FXP_EACH(N) results[l] = lanes.result(l);
  const auto words = bit_cast<Vec<W, BYTES / sizeof(W)>>(results);
  FXP_EACH(BYTES / sizeof(W)) reinterpret_cast<W*>(at)[l] = words[l];
}

template <class R, class Move> FXP_DEVICE R shuffle(R state, Move move) {
  Vec<unsigned, (sizeof(R) + 3) / 4> words{};
  memcpy(&words, &state, sizeof(R));
  FXP_EACH(sizeof(words) / 4) words[l] = move(words[l]);
  memcpy(&state, &words, sizeof(R));
  return state;
}

// Combines each G neighbouring threads. All of them get the very same bits. The whole warp must call it.
template <int G, class R> FXP_DEVICE R combine_threads(R state) {
#pragma unroll
  for (int offset = G / 2; offset > 0; offset /= 2)
    state.merge(shuffle(state, [=](unsigned word) { return __shfl_xor_sync(~0u, word, offset); }));
  if constexpr (G == 1 || is_same<R, Sum<float>> || is_same<R, Max<float>>) return state;  // these merges commute
  else return shuffle(state, [](unsigned word) { return __shfl_sync(~0u, word, 0, G); });
}

// Agreeing on the maximum first takes one exponential, not one for each step.
template <int G, class T> FXP_DEVICE ExpSum<T> combine_threads(ExpSum<T> state) {
  if constexpr (G == 1) return state;
  const T top = combine_threads<G>(Max<T>{state.value}).value;
  return {top, combine_threads<G>(Sum<T>{rounded_product(state.sum, term_under(top, state.value))}).value};
}

#if __CUDA_ARCH__ >= 900
// Copies this block's share of an array of PARTS shares to the same place in every other block of the cluster.
template <int PARTS, int WORDS, int THREADS> FXP_DEVICE void send_to_cluster(uint4* shares, int part) {
  for (unsigned i = threadIdx.x; i < PARTS * WORDS; i += THREADS) {
    uint4* word = shares + part * WORDS + i % WORDS;
    if (i / WORDS != part) *in_block(word, i / WORDS) = *word;
  }
}
#endif

// G neighbouring threads combine `partial(0)` to `partial(COUNT - 1)`.
template <int G, int COUNT, class Partial> FXP_DEVICE auto combine_partials(Partial partial) {
  using R = decltype(partial(0));
  const int member = threadIdx.x % G;
  R state = COUNT >= G || member < COUNT ? partial(member) : R::identity();
#pragma unroll 16
  for (int first = G; first < COUNT; first += G)
    state.merge(COUNT % G == 0 || first + member < COUNT ? partial(first + member) : R::identity());
  return combine_threads<G>(state);
}

}  // namespace fxp
