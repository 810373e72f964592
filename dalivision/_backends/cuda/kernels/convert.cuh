// The kernel that changes the dtype and normalizes, in one pass.

struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};

template <class T> inline float widened(T value) { return float(value); }
inline double widened(double value) { return value; }
inline float widened(BFloat value) { return bit_cast<float>(u32(value.bits) << 16); }

inline float widened(Half value) {
  u32 shifted = (value.bits & 0x7FFFu) << 13;
  float size = shifted < 0x7C00u << 13 ? bit_cast<float>(shifted) * 0x1p112f : bit_cast<float>(shifted | 0x7F800000u);
  return value.bits & 0x8000 ? -size : size;
}

template <class T, class Real> inline T narrowed(Real value) { return T(value); }
template <> inline i64 narrowed(float value) { return to_whole(value); }

// Stored in fewer bits, it wraps around as torch's cast does.
inline int truncated(float value) { return int(fabsf(value) < 0x1p31f ? value : 0); }
template <> inline u8 narrowed(float value) { return u8(truncated(value)); }
template <> inline u16 narrowed(float value) { return u16(truncated(value)); }
template <> inline i16 narrowed(float value) { return i16(truncated(value)); }

// Whether `rounding` applies: from a float to a whole number of at most 16 bits.
template <class From, class To> constexpr bool IS_ROUNDED = false;
template <> constexpr bool IS_ROUNDED<float, u8> = true;
template <> constexpr bool IS_ROUNDED<float, u16> = true;
template <> constexpr bool IS_ROUNDED<float, i16> = true;

template <> inline BFloat narrowed(float value) {
  u32 bits = bit_cast<u32>(value);
  return {u16(value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0)};
}

template <> inline Half narrowed(float value) {
  float size = fabsf(value);
  u32 bits = bit_cast<u32>(size);
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  u32 subnormal = bit_cast<u32>(size + 0.5f) - 0x3F000000;
  u32 normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  u32 finite = size < 0x1p-14f ? subnormal : normal, overflow = size == size ? 0x7C00 : 0x7E00;
  return {u16((bit_cast<u32>(value) >> 16 & 0x8000) | (size < 65536 ? finite : overflow))};
}

// Rounds to the target's dtype after each operation, so that fusing changes no bit.
template <class From, class To, bool divides, bool normalizes>
KERNEL convert(Work work, Frame source, Frame target, Scaling args) {
  using Real = decltype(widened(To()));
  Real scale = Real(args.scale);
  auto kept = [](Real value) { return widened(narrowed<To>(value)); };
  auto statistic = [&](int index) {
    return kept(sizeof(Real) == 8 ? Real(args.statistics.exact[index]) : Real(args.statistics[index]));
  };
  each_value<To>(work, target, [&](int c, int y, int x) {
    Real value = Real(widened(source.at<From>(c, y, x)));
    value = divides ? value / scale : value * scale;
    if constexpr (IS_ROUNDED<From, To>) {
      value = args.rounding == ROUND_NEAREST ? rintf(value) : args.rounding == ROUND_DOWN ? floorf(value) : value;
    }
    if constexpr (normalizes) value = kept(kept(value) - statistic(c)) / statistic(source.channels + c);
    return narrowed<To>(value);
  });
}
