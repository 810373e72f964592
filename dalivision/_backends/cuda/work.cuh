// What a kernel is written with.
//
// A kernel is a few passes. Each is a call of `each`, whose body is a pure function of one index. A kernel
// reads pixels and scratch memory only inside those bodies: for a large frame every pass is a launch of its
// own, in which the code around the bodies runs again.

struct Frame {
  u8* address;
  u64 channel_stride;            // in bytes
  u32 row_stride, pixel_stride;  // with 32 bits, each costs an address just one instruction
  int channels, height, width;

  template <class T> T& at(int c, int y, int x) const {
    return *reinterpret_cast<T*>(address + u64(u32(y)) * row_stride + u64(u32(x)) * pixel_stride + u32(c) * channel_stride);
  }
  i64 pixels() const { return i64(height) * width; }
  i64 values() const { return channels * pixels(); }
};

inline Frame planar(u8* address, int channels, int height, int width, int itemsize) {
  u32 row = u32(width) * itemsize;
  return {address, u64(row) * height, row, u32(itemsize), channels, height, width};
}

// The last field of some kernels' arguments. Most GPUs are slow even at converting a double, so a pass over
// the pixels reads the rounded values.
struct Sequence {
  const double* exact;
  const float* rounded;

  float operator[](int index) const { return rounded[index]; }
};

// Scratch memory, handed out from its start.
struct Arena {
  u8* address;
  i64 room;

  template <class T> T* take(i64 count) {
    i64 size = (count * i64(sizeof(T)) + 15) / 16 * 16;
    if (size > room) fail();
    address += size, room -= size;
    return reinterpret_cast<T*>(address - size);
  }
  template <class T> Frame frame(int channels, int height, int width) {
    T* values = take<T>(i64(channels) * height * width);
    return planar(reinterpret_cast<u8*>(values), channels, height, width, sizeof(T));
  }
};

struct Work {
  int first_thread, threads;  // this block's first among the threads that share the frame, and their count
  int passes, made, due;      // how many the kernel may make, how many it has, and which one is to run
  int frame_index;
  Arena scratch, kept;  // the second keeps its contents from one instruction to the next
};

// Visits the positions `first`, `first + step` and so on of a grid, in reading order, without a division.
template <class Body> inline void stride_over(int first, int step, int rows, int columns, Body body) {
  int down = step / columns, across = step % columns;
  ROLLED for (int y = first / columns, x = first % columns; y < rows; y += down) {
    body(y, x);
    x += across;
    if (x >= columns) x -= columns, y++;
  }
}

// One pass. Neighbouring threads get neighbouring columns.
template <class Body> inline void each(Work& work, int rows, int columns, Body body) {
  if (work.made == work.passes) fail();
  if (work.due == ALL_PASSES || work.due == work.made) {
    on_each_thread(max(i64(rows) * columns - work.first_thread, i64(0)), [&](int thread) {
      stride_over(work.first_thread + thread, work.threads, rows, columns, body);
    });
  }
  work.made++;
}

template <class Body> inline void each(Work& work, int count, Body body) {
  each(work, 1, count, [&](int, int index) { body(index); });
}

template <class T> struct Three {
  T values[3];

  T& operator[](int k) { return values[k]; }
  const T& operator[](int k) const { return values[k]; }
};

// Writes all channels of one pixel, three at a time so that their loads overlap. A last group repeats a channel.
template <class T, class Body> inline void write_pixel(const Frame& target, int y, int x, Body body) {
  ROLLED for (int c = 0, last = target.channels - 1; c <= last; c += 3) {
    Three<int> channels = {c, min(c + 1, last), min(c + 2, last)};
    Three<T> values = body(channels);
    UNROLLED for (int k = 0; k < 3; k++) target.at<T>(channels[k], y, x) = values[k];
  }
}

template <class T, class Body> inline void write_values(const Frame& target, int y, int x, Body body) {
  write_pixel<T>(target, y, x, [&](Three<int> c) { return Three<T>{body(c[0]), body(c[1]), body(c[2])}; });
}

// A pass that writes `body(c, y, x)` to each value of the target.
template <class T, class Body> inline void each_value(Work& work, const Frame& target, Body body) {
  each(work, target.height, target.width, [&](int y, int x) {
    write_values<T>(target, y, x, [&](int c) -> T { return body(c, y, x); });
  });
}

// A pass that changes each value on its own, by `change(value, c)`.
template <class T, class Change>
inline void map_values(Work& work, const Frame& source, const Frame& target, Change change) {
  each_value<T>(work, target, [&](int c, int y, int x) { return change(source.at<T>(c, y, x), c); });
}

// A pass that changes each pixel of a colour image on its own.
template <class T, class Change>
inline void map_colours(Work& work, const Frame& source, const Frame& target, Change change) {
  each(work, target.height, target.width, [&](int y, int x) {
    Three<T> colour = change(source.at<T>(0, y, x), source.at<T>(1, y, x), source.at<T>(2, y, x));
    UNROLLED for (int c = 0; c < 3; c++) target.at<T>(c, y, x) = colour[c];
  });
}

// Three passes that merge `at(y, x)` over the frame, in an order that depends on its size alone.
template <class Total, class At> inline const Total* reduce(Work& work, const Frame& frame, At at) {
  int lanes = int(min(frame.pixels() / 32 + 1, i64(1 << 16))), groups = int(sqrtf(float(lanes)));
  Total *parts = work.scratch.take<Total>(lanes), *sums = work.scratch.take<Total>(groups + 1);
  each(work, lanes, [&](int lane) {
    Total total;
    stride_over(lane, lanes, frame.height, frame.width, [&](int y, int x) { total.merge(at(y, x)); });
    parts[lane] = total;
  });
  each(work, groups, [&](int group) {
    Total total;
    for (int lane = group; lane < lanes; lane += groups) total.merge(parts[lane]);
    sums[group] = total;
  });
  each(work, 1, [&](int) {
    Total total;
    for (int group = 0; group < groups; group++) total.merge(sums[group]);
    sums[groups] = total;
  });
  return sums + groups;
}
