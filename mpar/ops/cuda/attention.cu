// A block takes one token of qkv [batch, length, width], and turns the pairs in its first `heads` heads.
KERNEL rotate(T* qkv, const W* cosines, const W* sines, Int length, Int width, Int heads, Int pairs) {
  qkv += blockIdx.x * width;
  Int table = blockIdx.x % length * pairs;
  ALONG_ROW(n, heads * pairs) {
    T* pair = qkv + n / pairs * 2 * pairs + n % pairs;
    W first = (W)pair[0], second = (W)pair[pairs], c = cosines[table + n % pairs], s = sines[table + n % pairs];
    pair[0] = (T)(first * c - second * s);
    pair[pairs] = (T)(second * c + first * s);
  }
}

// A block takes one query's scores. The queries of a tile are the last `tile` positions of the keys.
KERNEL causal_exp(const W* scores, T* weights, W* totals, Int keys, Int tile, W scale) {
  scores += blockIdx.x * keys, weights += blockIdx.x * keys;
  Int visible = keys - tile + blockIdx.x % tile + 1;
  W peak = LOWEST, sum = 0;
  ALONG_ROW(i, visible) peak = scores[i] > peak ? scores[i] : peak;
  peak = block_max(peak);
  ALONG_ROW(i, keys) {
    W weight = i < visible ? exp((scores[i] - peak) * scale) : 0;
    weights[i] = (T)weight, sum += weight;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

KERNEL softmax_backward(const T* weights, const W* dweights, const W* means, T* dscores, Int keys) {
  Int row = blockIdx.x * keys;
  ALONG_ROW(i, keys) dscores[row + i] = (T)((dweights[row + i] - means[blockIdx.x]) * (W)weights[row + i]);
}
