// Pillow's affine and perspective warps. Its arithmetic is in doubles and truncates, so only doubles give its pixels.

inline double with_16_fraction_bits(double value) { return floor(value * 65536 + 0.5) / 65536; }

// Whether Pillow steps through a nearest affine warp in fixed point, or else with doubles.
inline bool is_fixed_point(const CornerMapping& m, int height, int width) {
  double reach = 0;
  for (int corner = 0; corner < 4; corner++) {
    int x = width * (corner & 1), y = height * (corner >> 1);
    reach = max(reach, max(fabs(x * m.a + y * m.b + m.c), fabs(x * m.d + y * m.e + m.f)));
  }
  return (m.b != 0 || m.d != 0) && reach < 32768;
}

// Interpolates between `at(-1)` to `at(2)`, or the middle two of those.
template <int taps, class At> inline double interpolated(double part, At at) {
  double b = at(0), c = at(1);
  if constexpr (taps == 2) {
    return b + (c - b) * part;
  } else {
    double a = at(-1), d = at(2);
    return b + part * ((c - a) + part * ((2 * (a - b) + c - d) + part * (b - a - c + d)));
  }
}

template <int taps> KERNEL pil_warp(Work work, Frame source, Frame target, CornerMapping m) {
  auto sample = [&](int y, int x, double across, double down) {
    if (!(across >= 0 && across < source.width && down >= 0 && down < source.height)) {
      write_values<u8>(target, y, x, [&](int c) { return u8(int(m.fills[c])); });
      return;
    }
    if (taps > 1) across -= 0.5, down -= 0.5;
    int column = int(floor(across)), row = int(floor(down));
    ROLLED for (int c = 0; c < target.channels; c++) {
      auto at = [&](int j, int i) {
        return source.at<u8>(c, clamp_index(row + j, source.height), clamp_index(column + i, source.width));
      };
      if constexpr (taps == 1) {
        target.at<u8>(c, y, x) = at(0, 0);
      } else {
        auto along_row = [&](int j) { return interpolated<taps>(across - column, [&](int i) { return at(j, i); }); };
        target.at<u8>(c, y, x) = u8(clamp_index(int(interpolated<taps>(down - row, along_row)), 256));
      }
    }
  };
  if (taps > 1 || m.is_perspective) {
    each(work, target.height, target.width, [&](int y, int x) {
      double u = x + 0.5, v = y + 0.5, across = m.a * u + m.b * v + m.c, down = m.d * u + m.e * v + m.f;
      if (m.is_perspective) across /= m.g * u + m.h * v + 1, down /= m.g * u + m.h * v + 1;
      sample(y, x, across, down);
    });
  } else if (is_fixed_point(m, target.height, target.width)) {
    auto fixed = with_16_fraction_bits;  // sums of such numbers are exact, so they need not be made in turn
    double left = fixed(m.c + m.a * 0.5 + m.b * 0.5), top = fixed(m.f + m.d * 0.5 + m.e * 0.5);
    double a = fixed(m.a), b = fixed(m.b), d = fixed(m.d), e = fixed(m.e);
    each(work, target.height, target.width, [&](int y, int x) { sample(y, x, left + y * b + x * a, top + y * e + x * d); });
  } else {
    // The rounding of these running sums decides Pillow's ties, so a thread walks along each row.
    each(work, target.height, [&](int y) {
      double across = m.c + m.b * 0.5 + m.a * 0.5, down = m.f + m.e * 0.5 + m.d * 0.5;
      for (int above = 0; above < y; above++) across += m.b, down += m.e;
      ROLLED for (int x = 0; x < target.width; x++, across += m.a, down += m.d) sample(y, x, across, down);
    });
  }
}
