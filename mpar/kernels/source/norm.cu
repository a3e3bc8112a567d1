// LayerNorm if `centred`, else RMSNorm, whose bias is zeros.
// Backward remakes the normed row from x, its mean and its scale.

KERNEL norm_forward(const T* x, const T* gain, const T* bias, T* y, W* means, W* scales, Int width, Int centred,
                    W eps) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  W sum = 0, squares = 0;
  REDUCING_ROW(i, width, +: sum) sum += (W)x[i];
  W mean = centred ? block_sum(sum) / width : 0;
  REDUCING_ROW(i, width, +: squares) squares += ((W)x[i] - mean) * ((W)x[i] - mean);
  W scale = 1 / square_root(block_sum(squares) / width + eps);
  ALONG_ROW(i, width) y[i] = (T)(((W)x[i] - mean) * scale * (W)gain[i] + (W)bias[i]);
  if (threadIdx.x == 0) means[blockIdx.x] = mean, scales[blockIdx.x] = scale;
}

KERNEL norm_backward(const T* x, const T* dy, const T* gain, const W* means, const W* scales, T* dx, Int width,
                     Int centred) {
  x += blockIdx.x * width, dy += blockIdx.x * width, dx += blockIdx.x * width;
  W mean = means[blockIdx.x], scale = scales[blockIdx.x], sum = 0, dot = 0;
  REDUCING_ROW(i, width, +: sum, dot) {
    W grad = (W)dy[i] * (W)gain[i];
    sum += grad, dot += grad * ((W)x[i] - mean) * scale;
  }
  W shift = centred ? block_sum(sum) / width : 0, along = block_sum(dot) / width;
  ALONG_ROW(i, width) dx[i] = (T)(((W)dy[i] * (W)gain[i] - shift - ((W)x[i] - mean) * scale * along) * scale);
}

// partial[block]: the gain's gradient from one run of `per_run` rows. It starts as zeros.
KERNEL norm_gain_grad(const T* x, const T* dy, const W* means, const W* scales, W* partial, Int rows, Int width,
                      Int per_run) {
  partial += blockIdx.x * width;
  for (Int row = blockIdx.x * per_run; row < (blockIdx.x + 1) * per_run && row < rows; ++row) {
    W mean = means[row], scale = scales[row];
    ALONG_ROW(i, width) partial[i] += (W)dy[row * width + i] * ((W)x[row * width + i] - mean) * scale;
  }
}
