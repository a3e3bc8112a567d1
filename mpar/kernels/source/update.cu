// A block takes one row of the table and adds its tokens in order: tokens[starts[block]] and on.
KERNEL add_rows(G* grad, const T* x, const Int* rows, const Int* starts, const Int* tokens, Int width) {
  grad += rows[blockIdx.x] * width;
  ALONG_ROW(i, width) {
    W sum = 0;
    for (Int n = starts[blockIdx.x]; n < starts[blockIdx.x + 1]; ++n) sum += (W)x[tokens[n] * width + i];
    grad[i] = (G)((W)grad[i] + sum);
  }
}

// A block takes `per_block` of the `count` elements.
KERNEL adamw(W* weights, const G* grad, W* exp_avg, W* exp_avg_sq, Int count, Int per_block, W grad_factor, W keep,
             W beta1, W rest1, W beta2, W rest2, W step_size, W eps) {
  Int first = blockIdx.x * per_block, width = count - first < per_block ? count - first : per_block;
  weights += first, grad += first, exp_avg += first, exp_avg_sq += first;
  ALONG_ROW(i, width) {
    W g = (W)grad[i] * grad_factor;
    W m = exp_avg[i] = beta1 * exp_avg[i] + rest1 * g;
    W v = exp_avg_sq[i] = beta2 * exp_avg_sq[i] + rest2 * g * g;
    weights[i] = weights[i] * keep - step_size * m / (square_root(v) + eps);
  }
}
