// Philox 4x32-10 (Salmon et al., 2011): a pure function of seed, stream and position, so any plan draws the same.
namespace fxp {

FXP_DEVICE Vec<unsigned, 4> philox(int64 seed, unsigned stream, unsigned long long block) {
  Vec<unsigned, 4> c{{(unsigned)block, (unsigned)(block >> 32), stream, 0}};
  unsigned low = seed, high = seed >> 32;
  FXP_EACH(10) {
    const unsigned long long a = 0xD2511F53ull * c[0], b = 0xCD9E8D57ull * c[2];
    c = {{(unsigned)(b >> 32) ^ c[1] ^ low, (unsigned)b, (unsigned)(a >> 32) ^ c[3] ^ high, (unsigned)a}};
    low += 0x9E3779B9, high += 0xBB67AE85;
  }
  return c;
}

FXP_DEVICE float to_uniform(unsigned bits) { return __uint_as_float(0x3f800000 | bits >> 9) - 1.f; }

FXP_DEVICE float uniform(int64 seed, unsigned stream, int64 position) {
  const Vec<unsigned, 4> bits = philox(seed, stream, position >> 2);
  return to_uniform(position & 2 ? (position & 1 ? bits[3] : bits[2]) : (position & 1 ? bits[1] : bits[0]));
}

// N and `first` are multiples of 4.
template <int N> FXP_DEVICE Vec<float, N> uniform_vector(int64 seed, unsigned stream, int64 first) {
  Vec<float, N> x;
  FXP_EACH(N) x[l] = to_uniform(philox(seed, stream, (first >> 2) + l / 4)[l % 4]);
  return x;
}

}  // namespace fxp
