// Kernels that blend a frame with a duller one: black, grey, its mean or its blur.

template <class T, Arithmetic arithmetic> inline float luma(T red, T green, T blue) {
  if (arithmetic == PIL) return float((int(red) * 19595 + int(green) * 38470 + int(blue) * 7471 + 0x8000) >> 16);
  float value = red * 0.2989f;
  if (arithmetic == V1) value = value + green * 0.587f + blue * 0.114f;
  else value = fmaf(blue, 0.114f, fmaf(green, 0.587f, value));
  return IS_BYTE<T> ? floorf(value) : value;
}

template <class T, Arithmetic arithmetic> inline float luma_at(const Frame& frame, int y, int x) {
  return luma<T, arithmetic>(frame.at<T>(0, y, x), frame.at<T>(1, y, x), frame.at<T>(2, y, x));
}

template <class T, Arithmetic arithmetic> struct Blend {
  float factor, rest;

  explicit Blend(Amount args) : factor(float(args.value)), rest(float(1 - args.value)) {}

  T operator()(float value, float dull) const {
    if (arithmetic == PIL) return clamped<T>(dull + factor * (value - dull));
    return clamped<T>(arithmetic == V1 ? factor * value + rest * dull : fmaf(dull, rest, value * factor));
  }
};

template <class T, Arithmetic arithmetic> KERNEL gray(Work work, Frame source, Frame target, NoArguments) {
  each(work, target.height, target.width, [&](int y, int x) {
    target.at<T>(0, y, x) = T(luma_at<T, arithmetic>(source, y, x));
  });
}

template <class T> KERNEL brightness(Work work, Frame source, Frame target, Amount args) {
  float factor = float(args.value);
  map_values<T>(work, source, target, [&](T value, int) { return clamped<T>(value * factor); });
}

template <class T, Arithmetic arithmetic> KERNEL saturation(Work work, Frame source, Frame target, Amount args) {
  Blend<T, arithmetic> blend(args);
  map_colours<T>(work, source, target, [&](T red, T green, T blue) {
    float dull = luma<T, arithmetic>(red, green, blue);
    return Three<T>{blend(red, dull), blend(green, dull), blend(blue, dull)};
  });
}

template <class T> struct Sum {
  i64 total = 0;

  Sum() {}
  explicit Sum(float level) : total(int(level)) {}
  void merge(Sum other) { total += other.total; }
  double value() const { return double(total); }
};

// A float and its rounding error, which together are nearly as precise as a double (Knuth's two-sum).
template <> struct Sum<float> {
  float total = 0, error = 0;

  Sum() {}
  explicit Sum(float value) : total(value) {}
  void merge(Sum other) {
    float sum = total + other.total, part = sum - total;
    error += (total - (sum - part)) + (other.total - part) + other.error;
    total = sum;
  }
  double value() const { return is_finite(total) ? double(total) + error : total; }
};

template <class T, Arithmetic arithmetic> KERNEL contrast(Work work, Frame source, Frame target, Amount args) {
  const Sum<T>* sum = reduce<Sum<T>>(work, source, [&](int y, int x) {
    return Sum<T>(source.channels == 1 ? source.at<T>(0, y, x) : luma_at<T, arithmetic>(source, y, x));
  });
  float* mean = work.scratch.take<float>(1);
  each(work, 1, [&](int) {
    double total = sum->value(), count = double(source.pixels());
    *mean = arithmetic == PIL ? float(int(total / count + 0.5)) : float(total) / float(count);
  });
  Blend<T, arithmetic> blend(args);
  map_values<T>(work, source, target, [&](T value, int) { return blend(value, *mean); });
}

template <class T, Arithmetic arithmetic> KERNEL sharpness(Work work, Frame source, Frame target, Amount args) {
  Blend<T, arithmetic> blend(args);
  each_value<T>(work, target, [&](int c, int y, int x) {
    float value = source.at<T>(c, y, x);
    // The border is its own blur. v1 blends it all the same, which can cost it a level.
    if (y == 0 || x == 0 || y == source.height - 1 || x == source.width - 1) {
      return arithmetic == V1 ? blend(value, value) : clamped<T>(value);
    }
    auto three = [&](int row) {
      return float(source.at<T>(c, row, x - 1)) + source.at<T>(c, row, x) + source.at<T>(c, row, x + 1);
    };
    float dull = (three(y - 1) + three(y) + three(y + 1) + 4 * value) * float(1.0 / 13);
    if (IS_BYTE<T>) dull = rintf(dull);
    return arithmetic == V2 ? clamped<T>(fmaf(dull - value, blend.rest, value)) : blend(value, dull);
  });
}
