// The phases of cross-entropy. A block takes one token's logits.

KERNEL largest_logit(const T* logits, W* peaks, Int width) {
  logits += blockIdx.x * width;
  W peak = LOWEST;
  ALONG_ROW(i, width) peak = (W)logits[i] > peak ? (W)logits[i] : peak;
  peak = block_max(peak);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

KERNEL exp_sum(const T* logits, const W* peaks, W* totals, Int width) {
  logits += blockIdx.x * width;
  W sum = 0;
  ALONG_ROW(i, width) sum += exp((W)logits[i] - peaks[blockIdx.x]);
  sum = block_sum(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

KERNEL logits_grad(T* logits, const Int* columns, const W* peaks, const W* totals, const W* weights, Int width) {
  logits += blockIdx.x * width;
  W weight = weights[blockIdx.x], factor = weight / totals[blockIdx.x];
  ALONG_ROW(i, width)
    logits[i] = (T)(exp((W)logits[i] - peaks[blockIdx.x]) * factor - (i == columns[blockIdx.x] ? weight : 0));
}
