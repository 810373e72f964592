"""The public objects, and the drivers behind them."""
