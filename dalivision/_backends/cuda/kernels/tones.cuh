// Kernels that map each level of a channel to another.

template <class T> KERNEL solarize(Work work, Frame source, Frame target, Amount args) {
  T threshold = T(args.value);
  map_values<T>(work, source, target, [&](T value, int) { return value >= threshold ? T(T(TOP<T>) - value) : value; });
}

KERNEL lift(Work work, Frame source, Frame target, Amount args) {
  int amount = int(args.value);
  map_values<u8>(work, source, target, [&](u8 value, int) { return u8(value < 128 ? value + amount : value); });
}

template <class T> KERNEL posterize(Work work, Frame source, Frame target, Amount args) {
  int bits = int(args.value);
  float levels = float(1 << bits);
  map_values<T>(work, source, target, [&](T value, int) -> T {
    if constexpr (IS_BYTE<T>) return u8(value & 0xFF00 >> bits);
    else return clamp(floorf(value * levels), levels - 1) * (1 / levels);
  });
}

// The least and the greatest value of up to three channels. Floats are compared as integers, which sends NaN
// to an end.
struct Ranges {
  int low[3] = {0x7FFFFFFF, 0x7FFFFFFF, 0x7FFFFFFF}, high[3] = {-0x7FFFFFFF - 1, -0x7FFFFFFF - 1, -0x7FFFFFFF - 1};

  static int ordered(int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }
  float least(int c) const { return bit_cast<float>(ordered(low[c])); }
  float most(int c) const { return bit_cast<float>(ordered(high[c])); }
  void merge(const Ranges& other) {
    UNROLLED for (int c = 0; c < 3; c++) low[c] = min(low[c], other.low[c]), high[c] = max(high[c], other.high[c]);
  }
};

template <class T, Arithmetic arithmetic> inline T stretched(float value, float low, float high) {
  if (low != low || high != high) low = high = not_a_number();
  if (arithmetic == PIL) {
    double gain = low == high ? 1 : 255 / double(high - low);
    return clamped<T>(float(floor(value * gain - (low == high ? 0 : low) * gain)));
  }
  float gain = arithmetic == V1 ? 1 / (high - low) * TOP<T> : (high - low) * float(1.0 / TOP<T>);
  if (low == high || (arithmetic == V1 && !is_finite(gain))) low = 0, gain = 1;
  return clamped<T>(arithmetic == V1 ? (value - low) * gain : (value - low) / gain);
}

template <class T, Arithmetic arithmetic> KERNEL autocontrast(Work work, Frame source, Frame target, NoArguments) {
  const Ranges* ranges = reduce<Ranges>(work, source, [&](int y, int x) {
    Ranges own;
    UNROLLED for (int c = 0; c < 3; c++) {
      float value = source.at<T>(min(c, source.channels - 1), y, x);
      own.low[c] = own.high[c] = Ranges::ordered(bit_cast<int>(value));
    }
    return own;
  });
  auto change = [&](float value, int c) { return stretched<T, arithmetic>(value, ranges->least(c), ranges->most(c)); };
  if constexpr (IS_BYTE<T>) {
    u8* table = work.scratch.take<u8>(3 * 256);
    each(work, 3, 256, [&](int c, int level) { table[256 * c + level] = change(float(level), c); });
    map_values<u8>(work, source, target, [&](u8 value, int c) { return table[256 * c + value]; });
  } else {
    map_values<T>(work, source, target, change);
  }
}

constexpr int WAYS = 8;  // neighbours tend to be equal, and would wait for each other at a single counter

KERNEL equalize(Work work, Frame source, Frame target, NoArguments) {
  int channels = source.channels;
  u32* counts = work.scratch.take<u32>(i64(channels) * WAYS * 256);
  u8* table = work.scratch.take<u8>(i64(channels) * 256);
  auto count = [&](int c, int way, int level) -> u32& { return counts[(i64(c) * WAYS + way) * 256 + level]; };
  each(work, channels, WAYS * 256, [&](int c, int index) { count(c, 0, index) = 0; });
  each(work, source.height, source.width, [&](int y, int x) {
    for (int c = 0; c < channels; c++) atomicAdd(&count(c, x % WAYS, source.at<u8>(c, y, x)), 1u);
  });
  each(work, channels, 256, [&](int c, int level) {
    for (int way = 1; way < WAYS; way++) count(c, 0, level) += count(c, way, level);
  });
  each(work, channels, 256, [&](int c, int level) {
    u32 brightest = 0, darker = 0;  // counts of pixels
    for (int other = 0; other < 256; other++) {
      u32 own = count(c, 0, other);
      brightest = own ? own : brightest, darker += other < level ? own : 0;
    }
    i64 step = (source.pixels() - brightest) / 255;
    table[256 * i64(c) + level] = u8(step ? min((step / 2 + darker) / step, i64(255)) : level);
  });
  map_values<u8>(work, source, target, [&](u8 value, int c) { return table[256 * i64(c) + value]; });
}

KERNEL lookup(Work work, Frame source, Frame target, Tables args) {
  map_values<u8>(work, source, target, [&](u8 value, int c) { return args.levels[256 * i64(c) + value]; });
}
