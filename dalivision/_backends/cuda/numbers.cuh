// Turning computed numbers into pixels, and the two functions whose library versions differ between builds.

template <class T> constexpr bool IS_BYTE = sizeof(T) == 1;
template <class T> constexpr float TOP = IS_BYTE<T> ? 255 : 1;

// Keeps NaN, as torch's clamp does.
inline float clamp(float value, float top) {
  value = value < 0 ? 0 : value;
  return value > top ? top : value;
}

inline int clamp_index(int index, int size) { return min(max(index, 0), size - 1); }
inline bool is_finite(float value) { return value - value == 0; }
inline float not_a_number() { return bit_cast<float>(0x7FC00000); }

// Clamps to the pixel's range, and truncates to a level.
template <class T> inline T clamped(float value) {
  if constexpr (IS_BYTE<T>) return u8(int(clamp(value, 255)));
  else return clamp(value, 1);
}

// Rounds a value that is in range to the nearest level.
template <class T> inline T rounded(float value) {
  if constexpr (IS_BYTE<T>) return u8(int(rintf(value)));
  else return value;
}

// What is out of range becomes the least int64, as on x86.
inline i64 to_whole(float value) { return fabsf(value) < 0x1p63f ? i64(value) : -0x7FFFFFFFFFFFFFFF - 1; }

constexpr double PI = 3.141592653589793;

// For |x| up to a few times pi, by Taylor's series about the nearest multiple of pi.
inline double sine(double x) {
  double halves = rint(x / PI), rest = fma(-halves, 1.2246467991473532e-16, fma(-halves, PI, x)), sum = 1;
  ROLLED for (int n = 25; n > 1; n -= 2) sum = 1 - sum * (rest * rest) / (n * (n - 1));
  return int(halves) % 2 ? -rest * sum : rest * sum;
}

// For x <= 0, to the precision of a double wherever the result is not 0 as a float.
inline double exponential(double x) {
  if (x < -110) return 0;
  double twos = rint(x / 0.6931471805599453), sum = 1;
  double rest = fma(-twos, 2.3190468138462996e-17, fma(-twos, 0.6931471805599453, x));
  ROLLED for (int n = 14; n > 0; n--) sum = 1 + sum * rest / n;
  return sum * bit_cast<double>((1023 + i64(twos)) << 52);
}
