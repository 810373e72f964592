// A separable Gaussian blur, and one pass of the box that Pillow blurs with.

struct Gaussian {
  int size;
  float* weights;
  int* dropped;  // how many taps are left out at either end

  Gaussian(Work& work, int size)
      : size(size), weights(work.scratch.take<float>(size)), dropped(work.scratch.take<int>(1)) {}

  void normalize(double negligible) const {
    double total = 0;
    ROLLED for (int tap = 0; tap < size; tap++) total += weights[tap];
    ROLLED for (int tap = 0; tap < size; tap++) weights[tap] = float(weights[tap] / total);
    int count = 0;
    for (double lost = 2.0 * weights[0]; lost < negligible; lost += 2.0 * weights[count]) count++;
    *dropped = count;
  }

  // The weighted sum of `at(c, index)` around `centre` for three channels, with the axis reflected at its ends.
  template <class To, class At> Three<To> sum(Three<int> channels, int centre, int length, At at) const {
    Three<float> totals = {0, 0, 0};
    ROLLED for (int tap = *dropped, end = size - tap; tap < end; tap++) {
      int index = length - 1 - abs(length - 1 - abs(centre + tap - size / 2));
      UNROLLED for (int k = 0; k < 3; k++) totals[k] = fmaf(at(channels[k], index), weights[tap], totals[k]);
    }
    return {rounded<To>(totals[0]), rounded<To>(totals[1]), rounded<To>(totals[2])};
  }
};

template <class T> KERNEL blur(Work work, Frame source, Frame target, Window args) {
  Gaussian ys(work, args.height), xs(work, args.width);
  each(work, ys.size + xs.size, [&](int index) {
    Gaussian own = index < ys.size ? ys : xs;
    int tap = index < ys.size ? index : index - ys.size;
    double distance = (tap - own.size / 2) / args.sigma;
    own.weights[tap] = float(exponential(-0.5 * (distance * distance)));
  });
  // Outer taps whose weights add up to less than 2e-6 move a byte by under a thousandth of a level.
  // Floats keep every tap, since an infinity gets through any weight.
  each(work, 2, [&](int axis) { Gaussian(axis ? xs : ys).normalize(IS_BYTE<T> ? 2e-6 : 0); });
  Frame smeared = work.scratch.frame<float>(source.channels, source.height, source.width);
  each(work, source.height, source.width, [&](int y, int x) {
    write_pixel<float>(smeared, y, x, [&](Three<int> channels) {
      return xs.sum<float>(channels, x, source.width, [&](int c, int column) { return source.at<T>(c, y, column); });
    });
  });
  each(work, source.height, source.width, [&](int y, int x) {
    write_pixel<T>(target, y, x, [&](Three<int> channels) {
      return ys.sum<T>(channels, y, source.height, [&](int c, int row) { return smeared.at<float>(c, row, x); });
    });
  });
}

KERNEL box_blur(Work work, Frame source, Frame target, Box args) {
  each_value<u8>(work, target, [&](int c, int y, int x) {
    u32 total = 1 << (BOX_BITS - 1);
    ROLLED for (int reach = args.radius + 1, tap = -reach; tap <= reach; tap++) {
      int row = args.is_vertical ? clamp_index(y + tap, source.height) : y;
      int column = args.is_vertical ? x : clamp_index(x + tap, source.width);
      total += source.at<u8>(c, row, column) * u32(abs(tap) == reach ? args.outer : args.inner);
    }
    return u8(total >> BOX_BITS);
  });
}
