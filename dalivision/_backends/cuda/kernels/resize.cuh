// Resizing: the width first, then the height. The formulas, and the precision of each operation in them, are
// those of torch and of Pillow. Doubles are used only to make the tables.

enum { BILINEAR, BICUBIC, LANCZOS, BOX, HAMMING };  // as in FILTERS
enum { NEAREST, NEAREST_EXACT, PIL_NEAREST };       // as in NEAREST_RULES
constexpr int PIL_BITS = 22;

// A resize along one axis of `size` pixels, from `offset` to `offset + span`, to `resized` outputs. Only the `kept`
// outputs from `first` on are computed.
struct Axis {
  int size, resized, first, kept;
  bool is_flipped;
  int filter;
  bool antialias;
  double offset, span;

  int output_at(int index) const { return first + (is_flipped ? kept - 1 - index : index); }
  bool is_identity() const { return size == resized && span == size && offset == 0; }
  double radius() const { return filter == BOX ? 0.5 : filter == HAMMING ? 1 : filter + 1; }
  int most_taps() const { return 2 * int(radius() * (antialias ? max(span / resized, 1.0) : 1)) + 4; }
};

inline Axis rows_of(const Frame& source, const Frame& target, const Resizing& args) {
  return {source.height, args.height, args.top, target.height, args.flips_rows, args.filter, args.antialias,
          args.box_top, args.box_height};
}

inline Axis columns_of(const Frame& source, const Frame& target, const Resizing& args) {
  return {source.width, args.width, args.left, target.width, args.flips_columns, args.filter, args.antialias,
          args.box_left, args.box_width};
}

inline double sinc(double x) { return x != 0 ? sine(x * PI) / (x * PI) : 1; }

OUTLINED double response(int filter, bool antialias, double x) {
  if (filter == BOX) return -0.5 < x && x <= 0.5;
  x = fabs(x);
  if (filter == HAMMING) return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54f + 0.46f * sine((0.5 - x) * PI)) : 0;
  if (filter == BILINEAR) return max(1 - x, 0.0);
  if (filter == LANCZOS) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  double a = antialias ? -0.5 : -0.75;
  if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

// The source pixels that one output reads. `centre` and `shrink` are in the precision that the weights have.
template <class Real> struct Taps {
  int start, count;
  Real centre, shrink;
  double position;

  Taps(const Axis& axis, int output) : start(output), count(1), centre(0), shrink(1), position(0) {
    if (axis.is_identity()) return;
    Real scale = Real(axis.span) / Real(axis.resized);
    if (axis.antialias) {
      Real stretch = max(scale, Real(1)), support = Real(axis.radius()) * stretch;
      centre = Real(axis.offset + scale * (output + 0.5)), shrink = 1 / stretch;
      start = max(int(centre - support + 0.5), 0);
      count = min(min(int(centre + support + 0.5), axis.size) - start, axis.most_taps());
      return;
    }
    position = sizeof(Real) == 4 ? fmaf(float(scale), float(output + 0.5), -0.5f) : scale * (output + 0.5) - 0.5;
    if (axis.filter == BILINEAR) position = max(position, 0.0);
    start = max(nearest(axis) - axis.filter, 0);
    count = min(nearest(axis) + axis.filter + 2, axis.size) - start;
  }

  int nearest(const Axis& axis) const { return min(int(floor(position)), axis.size - 1); }

  // Calls `take(tap, weight)` for each, and returns the largest weight as torch reckons it.
  template <class Take> double weigh(const Axis& axis, Take take) const {
    if (axis.is_identity()) return take(0, 1.0), 1.0;
    double largest = 0, total = 0;
    auto raw = [&](int tap) -> double {
      return Real(response(axis.filter, axis.antialias, Real((Real(tap + start) - centre + 0.5) * shrink)));
    };
    ROLLED for (int tap = 0; axis.antialias && tap < count; tap++) total = Real(total + raw(tap));
    ROLLED for (int tap = 0; tap < count; tap++) {
      double weight = total != 0 ? Real(raw(tap) / total) : 0;
      // Taps that fall outside the axis add their weight to its end.
      ROLLED for (int offset = -axis.filter; !axis.antialias && offset <= axis.filter + 1; offset++) {
        if (clamp_index(nearest(axis) + offset, axis.size) != start + tap) continue;
        weight += response(axis.filter, axis.antialias, offset - (position - nearest(axis)));
        largest = max(largest, weight);
      }
      largest = max(largest, weight);
      take(tap, weight);
    }
    return largest;
  }
};

// For each wanted output: where its taps start, how many there are, and their weights. Tap t of output i is
// at `t * kept + i`, so that neighbouring threads read neighbouring weights.
template <class Weight> struct Table {
  Axis axis;
  int *bits, *starts, *counts;  // `bits` are the fraction bits of integer weights
  Weight* weights;

  Table(Work& work, const Axis& axis) : axis(axis) {
    bits = work.scratch.take<int>(1 + 2 * i64(axis.kept)), starts = bits + 1, counts = starts + axis.kept;
    weights = work.scratch.take<Weight>(i64(axis.kept) * axis.most_taps());
  }

  // The weighted sum of three runs of values, each `step` bytes apart.
  template <class From, class To> Three<To> sum(int index, Three<const u8*> runs, u32 step) const {
    constexpr bool is_fixed = Weight(0.5f) == 0;
    int shift = is_fixed ? *bits : 1;
    Weight half = is_fixed ? 1 << (shift - 1) : 0;
    Three<Weight> totals = {half, half, half};
    const Weight* weight = weights + index;
    u64 offset = u64(u32(starts[index])) * step;
    ROLLED for (int left = counts[index]; left; left--, weight += axis.kept, offset += step) {
      UNROLLED for (int k = 0; k < 3; k++) {
        From value = *reinterpret_cast<const From*>(runs[k] + offset);
        if constexpr (is_fixed) totals[k] += *weight * value;
        else totals[k] = fmaf(value, *weight, totals[k]);
      }
    }
    Three<To> results;
    UNROLLED for (int k = 0; k < 3; k++) {
      if constexpr (is_fixed) results[k] = u8(clamp_index(totals[k] >> shift, 256));
      else results[k] = rounded<To>(IS_BYTE<To> ? clamp(totals[k], 255) : totals[k]);
    }
    return results;
  }
};

// A pass over the first `count(axis)` outputs of both axes.
template <class Weight, class Count, class Body>
inline void each_output(Work& work, const Table<Weight>& ys, const Table<Weight>& xs, Count count, Body body) {
  each(work, count(ys.axis) + count(xs.axis), [&](int index) {
    bool is_row = index < count(ys.axis);
    body(Table<Weight>(is_row ? ys : xs), is_row ? index : index - count(ys.axis));
  });
}

inline void fill_tables(Work& work, const Table<float>& ys, const Table<float>& xs, Arithmetic) {
  each_output(work, ys, xs, [](const Axis& axis) { return axis.kept; }, [](const Table<float>& table, int index) {
    Taps<float> taps(table.axis, table.axis.output_at(index));
    table.starts[index] = taps.start, table.counts[index] = taps.count;
    taps.weigh(table.axis, [&](int tap, double weight) {
      table.weights[i64(tap) * table.axis.kept + index] = float(weight);
    });
  });
}

inline void fill_tables(Work& work, const Table<int>& ys, const Table<int>& xs, Arithmetic arithmetic) {
  each(work, 1, [&](int) { *ys.bits = *xs.bits = PIL_BITS; });
  // torch takes as many bits as let the largest weight of any output, wanted or not, fit an int16.
  if (arithmetic != PIL) {
    each_output(work, ys, xs, [](const Axis& axis) { return axis.resized; }, [](const Table<int>& table, int output) {
      double largest = Taps<double>(table.axis, output).weigh(table.axis, [](int, double) {});
      int bits = 0;
      while (bits < PIL_BITS && int(0.5 + largest * (2 << bits)) < 1 << 15) bits++;
      atomicMin(table.bits, bits);
    });
  }
  each_output(work, ys, xs, [](const Axis& axis) { return axis.kept; }, [](const Table<int>& table, int index) {
    Taps<double> taps(table.axis, table.axis.output_at(index));
    table.starts[index] = taps.start, table.counts[index] = taps.count;
    taps.weigh(table.axis, [&](int tap, double weight) {
      double scaled = weight * (1 << *table.bits);
      table.weights[i64(tap) * table.axis.kept + index] = int(scaled + copysign(0.5, scaled));
    });
  });
}

template <class T, class Between, class Weight, class Real>
inline void resample_with(Work& work, const Frame& source, const Frame& target, const Resizing& args, Arithmetic arithmetic) {
  Table<Weight> ys(work, rows_of(source, target, args)), xs(work, columns_of(source, target, args));
  fill_tables(work, ys, xs, arithmetic);
  Taps<Real> first(ys.axis, ys.axis.first), last(ys.axis, ys.axis.first + ys.axis.kept - 1);
  Frame narrow = work.scratch.frame<Between>(source.channels, source.height, target.width);
  auto runs = [](const Frame& frame, Three<int> c, int y, int x) {
    return Three<const u8*>{&frame.at<u8>(c[0], y, x), &frame.at<u8>(c[1], y, x), &frame.at<u8>(c[2], y, x)};
  };
  each(work, last.start + last.count - first.start, target.width, [&](int row, int x) {
    write_pixel<Between>(narrow, first.start + row, x, [&](Three<int> c) {
      return xs.template sum<T, Between>(x, runs(source, c, first.start + row, 0), source.pixel_stride);
    });
  });
  each(work, target.height, target.width, [&](int y, int x) {
    write_pixel<T>(target, y, x, [&](Three<int> c) {
      return ys.template sum<Between, T>(y, runs(narrow, c, 0, x), narrow.row_stride);
    });
  });
}

// V1 sums in floats, and rounds bytes only at the end. The others sum bytes in fixed point.
template <class T, Arithmetic arithmetic> KERNEL resample(Work work, Frame source, Frame target, Resizing args) {
  if constexpr (arithmetic == V1) resample_with<T, float, float, float>(work, source, target, args, arithmetic);
  else resample_with<u8, u8, int, double>(work, source, target, args, arithmetic);
}

// Fills in the source index of one wanted output or, by Pillow's rule, of all at once.
inline void find_nearest(const Axis& axis, bool is_small, int index, int* found) {
  int output = axis.output_at(index), nearest = output;
  float scale = float(axis.size) / float(axis.resized);
  if (!axis.is_identity() && axis.filter == PIL_NEAREST) {
    double step = axis.span / axis.resized, position = axis.offset + 0.5 * step;  // its running sum decides its ties
    for (int own = -axis.first; index == 0 && own < axis.kept; own++, position += step) {
      if (own >= 0) found[axis.output_at(own) - axis.first] = min(int(position), axis.size - 1);
    }
    return;
  }
  if (axis.size != axis.resized) {
    if (axis.filter == NEAREST) nearest = int(float(output) * scale);
    else if (is_small) nearest = int(float((output + 0.5) * scale));
    else nearest = int(float(fmaf(scale, float(output + 0.5), -0.5f) + 0.5));
  }
  found[index] = min(nearest, axis.size - 1);
}

template <class T> KERNEL nearest(Work work, Frame source, Frame target, Resizing args) {
  Axis ys = rows_of(source, target, args), xs = columns_of(source, target, args);
  int *rows = work.scratch.take<int>(ys.kept), *columns = work.scratch.take<int>(xs.kept);
  // torch has another kernel for small outputs, which breaks a few ties the other way.
  bool is_small = ys.resized + xs.resized <= 128;
  each(work, ys.kept + xs.kept, [&](int index) {
    if (index < ys.kept) find_nearest(ys, is_small, index, rows);
    else find_nearest(xs, is_small, index - ys.kept, columns);
  });
  each_value<T>(work, target, [&](int c, int y, int x) -> T {
    T value = source.at<T>(c, rows[y], columns[x]);
    if constexpr (sizeof(T) == 8) return to_whole(float(value));  // torchvision resizes int64 as float32
    else return value;
  });
}

// Like Pillow, it divides by a reciprocal with 24 fraction bits.
KERNEL average_blocks(Work work, Frame source, Frame target, Factors args) {
  each_value<u8>(work, target, [&](int c, int y, int x) {
    int top = y * args.rows, left = x * args.columns;
    int rows = min(args.rows, source.height - top), columns = min(args.columns, source.width - left);
    u32 count = u32(rows * columns), total = count / 2;
    ROLLED for (int row = top; row < top + rows; row++) {
      ROLLED for (int column = left; column < left + columns; column++) total += source.at<u8>(c, row, column);
    }
    return u8(total * u32(0x1p32f / float(256 * count)) >> 24);
  });
}
