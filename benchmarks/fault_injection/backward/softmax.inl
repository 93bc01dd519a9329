ROW_FUNCTION void row(PARAMETERS, int i) {
  float top = -INFINITY;
  for (int j = 0; j < cols; ++j) {
    out[i * width + j] = x[i * cols + j] * gain[j];
    top = fmaxf(top, out[i * width + j]);
  }
  float sum = 0.0f;
  float dot = 0.0f;
  for (int j = 0; j < cols; ++j) {
    out[i * width + j] = expf(out[i * width + j] - top);
    sum += out[i * width + j];
    dot += out[i * width + j] * dy[i * cols + j];
  }
  for (int j = 0; j < cols; ++j) {
    float score = out[i * width + j] / sum * (dy[i * cols + j] - dot / sum);
    out[i * width + j] = score * gain[j];
    out[i * width + cols + j] = score * x[i * cols + j];
  }
}
