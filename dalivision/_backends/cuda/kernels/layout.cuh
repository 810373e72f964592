// Kernels that move pixels without computing with them.

template <class T> KERNEL gather(Work work, Frame source, Frame target, NoArguments) {
  map_values<T>(work, source, target, [](T value, int) { return value; });
}

// Every kernel here writes a target of any strides.
template <class T> KERNEL scatter(Work work, Frame source, Frame target, NoArguments args) {
  gather<T>(work, source, target, args);
}

template <class T> KERNEL flip(Work work, Frame source, Frame target, Axes args) {
  each_value<T>(work, target, [&](int c, int y, int x) {
    return source.at<T>(c, args.vertical ? source.height - 1 - y : y, args.horizontal ? source.width - 1 - x : x);
  });
}

enum { CONSTANT, EDGE, REFLECT, SYMMETRIC };  // as in PADDING_MODES

// The index inside an axis that a padding mode puts at `index`.
inline int fold(int index, int size, int mode) {
  if (0 <= index && index < size) return index;
  if (mode == EDGE || size == 1) return clamp_index(index, size);
  int period = mode == REFLECT ? 2 * size - 2 : 2 * size;
  index = (index % period + period) % period;
  return index < size ? index : period - index - (mode == SYMMETRIC);
}

template <class T> KERNEL pad(Work work, Frame source, Frame target, Padding args) {
  each(work, target.height, target.width, [&](int y, int x) {
    int row = args.top + y, column = args.left + x;
    bool is_inside = 0 <= row && row < source.height && 0 <= column && column < source.width;
    if (args.mode == CONSTANT && !is_inside) {
      write_values<T>(target, y, x, [&](int c) { return T(args.fills.exact[c]); });
      return;
    }
    row = fold(row, source.height, args.mode), column = fold(column, source.width, args.mode);
    write_values<T>(target, y, x, [&](int c) { return source.at<T>(c, row, column); });
  });
}

template <class T> KERNEL pick_channels(Work work, Frame source, Frame target, Picks args) {
  each_value<T>(work, target, [&](int c, int y, int x) { return source.at<T>(int(args.order[c]), y, x); });
}

template <class T> KERNEL erase(Work work, Frame source, Frame target, Patch args) {
  const T* values = reinterpret_cast<const T*>(args.values);
  each_value<T>(work, target, [&](int c, int y, int x) {
    int row = y - args.top, column = x - args.left;
    if (row < 0 || row >= args.height || column < 0 || column >= args.width) return source.at<T>(c, y, x);
    return values[args.is_flat ? c : (i64(c) * args.height + row) * args.width + column];
  });
}
