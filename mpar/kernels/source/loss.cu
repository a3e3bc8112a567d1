// The phases of cross-entropy. A block takes one token's logits.

KERNEL largest_logit(const T* logits, W* peaks, Int width) {
  logits += blockIdx.x * width;
  W peak = LOWEST;
  REDUCING_ROW(i, width, max: peak) peak = (W)logits[i] > peak ? (W)logits[i] : peak;
  peak = block_max(peak);
  if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
}

KERNEL exp_sum(const T* logits, const W* peaks, W* totals, Int width) {
  logits += blockIdx.x * width;
  W peak = peaks[blockIdx.x], sum = 0;
  REDUCING_ROW(i, width, +: sum) sum += exponential((W)logits[i] - peak);
  sum = block_sum(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

KERNEL logits_grad(T* logits, const Int* columns, const W* peaks, const W* totals, const W* weights, Int width) {
  logits += blockIdx.x * width;
  W weight = weights[blockIdx.x], factor = weight / totals[blockIdx.x], peak = peaks[blockIdx.x];
  int target = columns[blockIdx.x];
  ALONG_ROW(i, width) logits[i] = (T)(exponential((W)logits[i] - peak) * factor - ((int)i == target ? weight : 0));
}
