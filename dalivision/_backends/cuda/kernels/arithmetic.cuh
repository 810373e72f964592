// The kernel for arithmetic with numbers.

enum { MULTIPLY, DIVIDE, ADD, AT_LEAST, AT_MOST };  // as in the step

template <class T> KERNEL calculate(Work work, Frame source, Frame target, Operands args) {
  each_value<float>(work, target, [&](int c, int y, int x) {
    auto operand = [&](int operation) { return args.values[operation * source.channels + c]; };
    float value = float(source.at<T>(c, y, x)) * operand(MULTIPLY) / operand(DIVIDE) + operand(ADD);
    value = value < operand(AT_LEAST) ? operand(AT_LEAST) : value;
    return value > operand(AT_MOST) ? operand(AT_MOST) : value;
  });
}
