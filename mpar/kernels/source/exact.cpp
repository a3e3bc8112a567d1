// The elementwise passes of ops/exact.py and ops/portable.py, for a CPU. They give the same bits: this file is compiled
// by itself, with no fusing of a product and a sum, and only exact sums change their order.

static constexpr double ROUNDER = 0x1.8p52, SMALLEST = 0x1p-400;

static Int bits_of(double x) { Int bits; __builtin_memcpy(&bits, &x, 8); return bits; }
static double from_bits(Int bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }

// As integers, magnitudes keep their order, and a NaN is the largest.
static Int larger_magnitude(Int peak, double x) {
  Int magnitude = bits_of(x) & 0x7fffffffffffffff;
  return magnitude > peak ? magnitude : peak;
}

static double peak_of(const double* x, Int width) {
  Int peak = 0;
  REDUCING_ROW(i, width, max: peak) peak = larger_magnitude(peak, x[i]);
  return from_bits(peak);
}

// x as high + low, counted down from the power of two above `peak`. `unit` is 2^-bits.
struct Cut {
  double high, low;
  Cut(double x, double peak, double unit) {
    double power = 2 * from_bits(bits_of(peak > SMALLEST ? peak : SMALLEST) & 0x7ff0000000000000);
    double rounder = power * (ROUNDER * unit);
    high = (x + rounder) - rounder;
    rounder *= unit;
    low = ((x - high) + rounder) - rounder;
  }
};

// Unless `has_peaks`, these three find the peaks and write them.

// A block takes one row of x, and writes halves [rows, 2, width]. The high half goes at index `high`.
KERNEL cut_rows(const double* x, double* peaks, double* halves, Int width, Int has_peaks, Int high, double unit) {
  x += blockIdx.x * width, halves += blockIdx.x * 2 * width;
  if (!has_peaks) peaks[blockIdx.x] = peak_of(x, width);
  double peak = peaks[blockIdx.x], *highs = halves + high * width, *lows = halves + (1 - high) * width;
  ALONG_ROW(i, width) {
    Cut cut(x[i], peak, unit);
    highs[i] = cut.high, lows[i] = cut.low;
  }
}

// A block takes one matrix of x [matrices, rows, width], and writes halves [matrices, 2, rows, width].
KERNEL cut_columns(const double* x, double* peaks, double* halves, Int rows, Int width, Int has_peaks, Int high,
                   double unit) {
  Int size = rows * width;
  x += blockIdx.x * size, peaks += blockIdx.x * width, halves += blockIdx.x * 2 * size;
  if (!has_peaks) {
    ALONG_ROW(i, width) peaks[i] = 0;
    for (Int row = 0; row < size; row += width)
      ALONG_ROW(i, width) peaks[i] = from_bits(larger_magnitude(bits_of(peaks[i]), x[row + i]));
  }
  double *highs = halves + high * size, *lows = halves + (1 - high) * size;
  for (Int row = 0; row < size; row += width)
    ALONG_ROW(i, width) {
      Cut cut(x[row + i], peaks[i], unit);
      highs[row + i] = cut.high, lows[row + i] = cut.low;
    }
}

// A block sums one row of x into planes [2, rows].
KERNEL sum_planes(const double* x, double* peaks, double* planes, Int rows, Int width, Int has_peaks, double unit) {
  x += blockIdx.x * width;
  if (!has_peaks) peaks[blockIdx.x] = peak_of(x, width);
  double peak = peaks[blockIdx.x], high = 0, low = 0;
  REDUCING_ROW(i, width, +: high, low) {
    Cut cut(x[i], peak, unit);
    high += cut.high, low += cut.low;
  }
  planes[blockIdx.x] = high, planes[rows + blockIdx.x] = low;
}

// The rest take a flat array as one block.

KERNEL collapse(const double* high, const double* low, double* value, Int count) {
  ALONG_ROW(i, count) value[i] = (high[i] + low[i]) + 0.0;
}

// grad += high + low, rounded to the grid. `largest` gets the largest magnitude of a term.
KERNEL add_on_grid(double* grad, const double* high, const double* low, double* largest, Int count, double grid) {
  Int peak = 0;
  REDUCING_ROW(i, count, max: peak) {
    double term = high[i] + low[i];
    peak = larger_magnitude(peak, term);
    grad[i] += (term + ROUNDER * grid) - ROUNDER * grid;
  }
  *largest = from_bits(peak);
}

// In place. `series` has 13 coefficients, and ln 2 is `ln2` + `ln2_rest`.
KERNEL portable_exp(double* x, const double* series, Int count, double limit, double ln2, double ln2_rest) {
  double inverse = 1 / (ln2 + ln2_rest), c[13];
  for (int n = 0; n < 13; ++n) c[n] = series[n];
  ALONG_ROW(i, count) {
    double clipped = x[i] < -limit ? -limit : x[i] > limit ? limit : x[i];
    double shifted = clipped * inverse + ROUNDER, k = shifted - ROUNDER;  // the low bits of `shifted` are k too
    double r = (clipped - k * ln2) - k * ln2_rest;
    double sum = r * c[12];
    PRAGMA(GCC unroll 11) for (int n = 11; n > 0; --n) sum = (sum + c[n]) * r;
    double power = from_bits((Bits)(bits_of(shifted) + 1023) << 52);
    x[i] = x[i] < -limit ? 0 : (sum + c[0]) * power;
  }
}
