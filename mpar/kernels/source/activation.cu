// Each writes y, and overwrites x with the slope.

KERNEL bias_gelu(T* x, const T* bias, T* y, Int width, W linear, W cubic) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  ALONG_ROW(i, width) {
    W value = (W)x[i] + (W)bias[i];
    W gate = sigmoid(value * (linear + cubic * value * value));
    y[i] = (T)(value * gate);
    x[i] = (T)(gate + value * gate * (1 - gate) * (linear + 3 * cubic * value * value));
  }
}

KERNEL bias_erf_gelu(T* x, const T* bias, T* y, Int width, W peak_density) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  ALONG_ROW(i, width) {
    W value = (W)x[i] + (W)bias[i];
    W cdf = normal_cdf(value);
    y[i] = (T)(value * cdf);
    x[i] = (T)(cdf + value * peak_density * exponential(-value * value / 2));
  }
}

// A row of x is [gate | up], each `width` long.
KERNEL swiglu(T* x, const T* bias, T* y, Int width) {
  x += blockIdx.x * 2 * width, y += blockIdx.x * width;
  ALONG_ROW(i, width) {
    W gate = (W)x[i] + (W)bias[i];
    W up = (W)x[width + i] + (W)bias[width + i];
    W open = sigmoid(gate), silu = gate * open;
    y[i] = (T)(silu * up);
    x[i] = (T)((open + silu * (1 - open)) * up);
    x[width + i] = (T)silu;
  }
}
