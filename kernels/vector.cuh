// Vectors of lanes, and their loads and stores of up to 16 bytes.
namespace fxp {

template <class T, int N> struct Vec {
  T lane[N];
  FXP_DEVICE T& operator[](int l) { return lane[l]; }
  FXP_DEVICE const T& operator[](int l) const { return lane[l]; }
};

template <int N, class T> FXP_DEVICE Vec<T, N> spread(T x) {
  Vec<T, N> all;
  FXP_EACH(N) all[l] = x;
  return all;
}

// Which lanes of a vector exist, a bit for each: one instruction makes all their predicates.
using Lanes = unsigned;
constexpr int MOST_LANES = 16;
template <int N> constexpr Lanes EVERY_LANE = (1u << N) - 1;
FXP_DEVICE bool has_lane(Lanes lanes, int l) { return lanes & 1u << l; }

// Of a vector that starts `start` elements into a run, and `room` before its end.
template <int N, class I> FXP_DEVICE Lanes lanes_in_run(I start, I room) {
  static_assert(N <= MOST_LANES);
  // Not a clamp of `room`: see `opaque`.
  const Lanes before_end = room >= N ? EVERY_LANE<N> : room > 0 ? ~(~0u << room) : 0;
  return before_end & ~0u << max(-start, (I)0);
}

template <int BYTES> struct WordOf;
template <> struct WordOf<1> { using type = unsigned char; };
template <> struct WordOf<2> { using type = unsigned short; };
template <> struct WordOf<4> { using type = unsigned; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<16> { using type = uint4; };
template <int BYTES> using Word = typename WordOf<(BYTES < 16 ? BYTES : 16)>::type;

// A vector as it lies in memory. In registers, a Vec of halves would take twice the room.
template <class T, int N> struct alignas(sizeof(Word<sizeof(T) * N>)) Packed {
  using Part = Word<(sizeof(T) * N < 4 ? sizeof(T) * N : 4)>;
  static constexpr int PARTS = sizeof(T) * N / sizeof(Part);
  Part part[PARTS];

  FXP_DEVICE T get(int l) const {
    if constexpr (sizeof(T) == 8) return bit_cast<T>((unsigned long long)part[2 * l + 1] << 32 | part[2 * l]);
    else return bit_cast<T>(Word<sizeof(T)>(part[l * sizeof(T) / 4] >> l * sizeof(T) % 4 * 8));
  }
  template <int M = N, int FIRST = 0> FXP_DEVICE Vec<T, M> unpack() const {
    Vec<T, M> x;
    FXP_EACH(M) x[l] = get(FIRST + l);
    return x;
  }
};

// Words from several places, from which each lane picks its element.
template <class T, int WIDTH, int COUNT> struct Words {
  Packed<T, WIDTH> word[COUNT];
  template <int... PLACE> FXP_DEVICE Vec<T, sizeof...(PLACE)> pick() const { return {{word[PLACE / WIDTH].get(PLACE % WIDTH)...}}; }
};

template <class T, int N> FXP_DEVICE Packed<T, N> pack(const Vec<T, N>& x) {
  Packed<T, N> packed{};
  FXP_EACH(N) {
    if constexpr (sizeof(T) == 8) {
      const auto bits = bit_cast<unsigned long long>(x[l]);
      packed.part[2 * l] = bits, packed.part[2 * l + 1] = bits >> 32;
    } else {
      packed.part[l * sizeof(T) / 4] |= (unsigned)bit_cast<Word<sizeof(T)>>(x[l]) << l * sizeof(T) % 4 * 8;
    }
  }
  return packed;
}

// READ_ONLY is for tensors that the kernel never writes. `once` keeps a line from displacing others in L2.
enum Use { PLAIN, READ_ONLY };

template <Use USE, class W> FXP_DEVICE W load_word(const W* at, bool once) {
  if constexpr (USE == PLAIN) return *at;
  else return once ? __ldcs(at) : __ldg(at);
}

template <Use USE, class T> FXP_DEVICE T load(const T* at) {
  return bit_cast<T>(load_word<USE>(reinterpret_cast<const Word<sizeof(T)>*>(at), false));
}

// `at` is a multiple of ALIGNED elements.
template <Use USE, int N, int ALIGNED, class T> FXP_DEVICE Packed<T, N> load_vector(const T* at, bool once) {
  using W = Word<sizeof(T) * ALIGNED>;
  constexpr int WORDS = sizeof(T) * N / sizeof(W);
  Vec<W, WORDS> words;
  FXP_EACH(WORDS) words[l] = load_word<USE>(reinterpret_cast<const W*>(at) + l, once);
  return bit_cast<Packed<T, N>>(words);
}

template <class T, int N> FXP_DEVICE void copy_vector(Packed<T, N>& shared, const T* at, bool once) {
  FXP_EACH(sizeof(shared) / 16) copy_async((uint4*)&shared + l, (const uint4*)at + l, once);
}

// These three are for a vector that may hang over either end of a tensor of `span` elements.
template <Use USE, int N, class T, class I> FXP_DEVICE Packed<T, N> load_edge(const T* base, I at, I span) {
  constexpr int PART = N < MOST_LANES ? N : MOST_LANES;  // the words around a shifted vector hold more
  Vec<T, N> x;
  FXP_EACH(N) {
    const I first = at + l / PART * PART;
    const Lanes lanes = first > -PART ? lanes_in_run<PART>(first, span - first) : 0;
    x[l] = has_lane(lanes, l % PART) ? load<USE>(base + at + l) : T{};
  }
  return pack(x);
}

template <Use USE, int N, int ALIGNED, class T, class I>
FXP_DEVICE Packed<T, N> load_vector(const T* base, I at, I span, bool once) {
  return at >= 0 && at + N <= span ? load_vector<USE, N, ALIGNED>(base + at, once) : load_edge<USE, N>(base, at, span);
}

template <class T, int N, class I> FXP_DEVICE void copy_vector(Packed<T, N>& shared, const T* base, I at, I span, bool once) {
  if (at >= 0 && at + N <= span) copy_vector(shared, base + at, once);
  else shared = load_edge<PLAIN, N>(base, at, span);
}

template <int ALIGNED, class T, int N> FXP_DEVICE void store_vector(T* at, const Vec<T, N>& x, bool once) {
  using W = Word<sizeof(T) * ALIGNED>;
  constexpr int WORDS = sizeof(T) * N / sizeof(W);
  const auto words = bit_cast<Vec<W, WORDS>>(pack(x));
  FXP_EACH(WORDS) {
    if (once) __stcs(reinterpret_cast<W*>(at) + l, words[l]);
    else store_word(reinterpret_cast<W*>(at) + l, words[l]);
  }
}

// Narrowing to half takes one instruction for two lanes.
template <class To, class From, int N> FXP_DEVICE Vec<To, N> cast(const Vec<From, N>& x) {
  Vec<To, N> y;
  if constexpr (is_half<To> && is_same<From, float> && N % 2 == 0) {
    FXP_EACH_PAIR(N) {
      const unsigned bits = To::narrow_pair(x[l], x[l + 1]);
      y[l].bits = bits, y[l + 1].bits = bits >> 16;
    }
  } else {
    FXP_EACH(N) y[l] = cast<To>(x[l]);
  }
  return y;
}

}  // namespace fxp
