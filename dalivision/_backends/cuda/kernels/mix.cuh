// The kernel that stands before, between and after the branches of a `Mix`.

enum { SUM, FADES, SUM_THEN_FADE };  // as in Mixing

inline float fade(float start, float end, float share) { return floorf(clamp(start + share * (end - start), 255)); }

template <class T> KERNEL mix(Work work, Frame source, Frame target, Term args) {
  const float* weights = reinterpret_cast<const float*>(args.weights) + i64(args.terms) * work.frame_index;
  float weight = args.term || args.mixing == SUM ? weights[args.term] : float(args.mixing == FADES);
  Frame originals = work.kept.frame<T>(source.channels, source.height, source.width);
  Frame sums = work.kept.frame<float>(source.channels, source.height, source.width);
  each(work, source.height, source.width, [&](int y, int x) {
    ROLLED for (int c = 0; c < source.channels; c++) {
      T value = source.at<T>(c, y, x), &original = originals.at<T>(c, y, x);
      float& sum = sums.at<float>(c, y, x);
      if (args.term == 0) original = value, sum = 0;
      sum = args.term && args.mixing == FADES ? fade(sum, value, weight) : sum + weight * value;
      float result = args.mixing == SUM_THEN_FADE ? fade(original, floorf(sum), weights[0]) : sum;
      target.at<T>(c, y, x) = args.term < args.terms - 1 ? original : IS_BYTE<T> ? T(int(result)) : T(result);
    }
  });
}
