// Affine, perspective and elastic warps, by the arithmetic of torchvision's grid and of `grid_sample`.

// From a coordinate between -1 and 1 to one in pixels. What lies far outside, and NaN, moves to just outside.
inline float unnormalized(float coordinate, int size) {
  float position = fmaf(coordinate + 1, 0.5f * size, -0.5f);
  position = position > -2 ? position : -2;
  return position < size ? position : size;
}

// Interpolates between `at(row, column)` for the four pixels from (0, 0) to (1, 1).
template <class At> inline float bilinear(float x, float y, At at) {
  float left = 1 - x, up = 1 - y, total = fmaf(at(0, 1), up * x, at(0, 0) * (up * left));
  return fmaf(at(1, 1), y * x, fmaf(at(1, 0), y * left, total));
}

template <class T, bool is_bilinear> KERNEL warp(Work work, Frame source, Frame target, Mapping args) {
  float half_width = 0.5f * source.width, half_height = 0.5f * source.height;
  float a = float(args.a) / half_width, b = float(args.b) / half_width, c = float(args.c) / half_width;
  float d = float(args.d) / half_height, e = float(args.e) / half_height, f = float(args.f) / half_height;
  float g = float(args.g), h = float(args.h);
  float left = args.is_perspective ? 0.5f : float(0.5 - 0.5 * target.width);
  float top = args.is_perspective ? 0.5f : float(0.5 - 0.5 * target.height);
  const float* grid = reinterpret_cast<const float*>(args.grid);
  each(work, target.height, target.width, [&](int y, int x) {
    float u = left + x, v = top + y, across, down;
    auto dot = [&](float p, float q) { return args.is_fused ? fmaf(v, q, u * p) : u * p + v * q; };
    if (args.has_grid) {
      across = grid[i64(y) * target.width + x], down = grid[target.pixels() + i64(y) * target.width + x];
    } else {
      across = dot(a, b) + c, down = dot(d, e) + f;
      if (args.is_perspective) across = across / (dot(g, h) + 1) - 1, down = down / (dot(g, h) + 1) - 1;
    }
    across = unnormalized(across, source.width), down = unnormalized(down, source.height);
    int column = int(is_bilinear ? floorf(across) : rintf(across));
    int row = int(is_bilinear ? floorf(down) : rintf(down));
    across -= column, down -= row;
    auto is_inside = [&](int j, int i) { return u32(row + j) < u32(source.height) && u32(column + i) < u32(source.width); };
    float cover = bilinear(across, down, [&](int j, int i) { return float(is_inside(j, i)); });
    write_values<T>(target, y, x, [&](int channel) {
      auto at = [&](int j, int i) { return is_inside(j, i) ? float(source.at<T>(channel, row + j, column + i)) : 0; };
      if (!is_bilinear) return rounded<T>(is_inside(0, 0) ? at(0, 0) : args.fills[channel]);
      float value = bilinear(across, down, at), fill = args.fills[channel];
      if (args.is_filled) value = args.is_v1 ? value * cover + (1 - cover) * fill : (value - fill) * cover + fill;
      return rounded<T>(value);
    });
  });
}
