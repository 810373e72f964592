// Hue shifts through HSV: torchvision's in floats, and Pillow's in bytes.

// The hue in sixths of a turn is the first term, plus the second, less the third.
inline Three<float> hue_terms(float red, float green, float blue, float most, float spread) {
  float base = most == red ? 0 : most == green ? 2 : 4;
  float plus = most == red ? blue : most == green ? red : green;
  float minus = most == red ? green : most == green ? blue : red;
  return {base, (most - plus) / spread, (most - minus) / spread};
}

// Red, green and blue in one of the six sectors of the hue circle.
inline Three<float> arranged(int sector, float most, float least, float falling, float rising) {
  Three<float> colour;
  UNROLLED for (int c = 0; c < 3; c++) {
    int since = (sector + 5 - 2 * c) % 6;
    colour[c] = since % 3 == 0 ? (sector % 2 ? falling : rising) : since > 3 ? most : least;
  }
  return colour;
}

template <class T, Arithmetic arithmetic> KERNEL hue(Work work, Frame source, Frame target, Amount args) {
  constexpr bool is_v1 = arithmetic == V1;
  float shift = float(args.value);
  auto read = [](float value) { return !IS_BYTE<T> ? value : is_v1 ? value / 255 : value * float(1.0 / 255); };
  auto write = [](float value) { return IS_BYTE<T> ? T(int(value * 255.999f)) : T(value); };
  map_colours<T>(work, source, target, [&](T old_red, T old_green, T old_blue) {
    float red = read(old_red), green = read(old_green), blue = read(old_blue);
    float most = red != red || green != green || blue != blue ? not_a_number() : max(max(red, green), blue);
    float spread = most - min(min(red, green), blue), saturation = spread / (spread != 0 ? most : 1);
    Three<float> terms = hue_terms(red, green, blue, most, spread != 0 ? spread : 1);
    float sixths = terms[0] + terms[1] - terms[2], turn = (is_v1 ? sixths / 6 : sixths * float(1.0 / 6)) + 1;
    turn = turn - floorf(turn) + shift;
    sixths = (turn - floorf(turn)) * 6;
    float sector = floorf(sixths), part = sixths - sector;
    float rising = is_v1 ? 1 - saturation * (1 - part) : saturation * part + (1 - saturation);
    Three<float> colour = arranged(sector < 6 ? int(sector) : sector == 6 ? 0 : 4,  // 4 is torch's for NaN
                                   most, clamp((1 - saturation) * most, 1),
                                   clamp((1 - saturation * part) * most, 1), clamp(rising * most, 1));
    if (is_v1 && part != part) colour = {part, part, part};  // v1 selects by multiplying, which spreads a NaN
    return Three<T>{write(colour[0]), write(colour[1]), write(colour[2])};
  });
}

// Pillow rounds hue and saturation to bytes, and its results depend on the doubles that it uses on the way.
KERNEL pil_hue(Work work, Frame source, Frame target, Amount args) {
  int shift = int(args.value * 255);
  map_colours<u8>(work, source, target, [&](float red, float green, float blue) {
    float most = max(max(red, green), blue), spread = most - min(min(red, green), blue);
    Three<float> terms = hue_terms(red, green, blue, most, max(spread, 1.f));
    double turn = double(float(double(terms[0]) + terms[1] - terms[2])) / 6 + 1;
    int level = (int(double(float(turn - floor(turn))) * 255) + shift) & 255;
    float saturation = float(int(double(spread / max(most, 1.f)) * 255)) / 255;
    int sector = level * 6 / 255;
    float part = float(level * 6.0 / 255 - sector);
    auto dimmed = [&](double share) { return float(floor(most * (1 - share) + 0.5)); };
    Three<float> colour =
        arranged(sector % 6, most, dimmed(saturation), dimmed(saturation * part), dimmed(saturation * (1.0 - part)));
    return Three<u8>{u8(colour[0]), u8(colour[1]), u8(colour[2])};
  });
}
