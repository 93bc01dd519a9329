ROW_FUNCTION void row(PARAMETERS, int i) {
  for (int j = 0; j < cols; ++j) {
    float value = x[i * cols + j];
    float open = 1.0f / (1.0f + expf(-value));
    float slope = open * (1.0f + value * (1.0f - open));
    out[i * width + j] = dy[i * cols + j] * gain[j] * slope;
    out[i * width + cols + j] = dy[i * cols + j] * value * open;
  }
}
