ROW_FUNCTION void row(PARAMETERS, int i) {
  float sum = 0.0f;
  for (int j = 0; j < cols; ++j) {
    sum += x[i * cols + j];
  }
  float mean = sum / cols;
  float squares = 0.0f;
  float total = 0.0f;
  float dot = 0.0f;
  for (int j = 0; j < cols; ++j) {
    float gap = x[i * cols + j] - mean;
    squares += gap * gap;
    total += dy[i * cols + j] * gain[j];
    dot += dy[i * cols + j] * gain[j] * gap;
  }
  float scale = 1.0f / sqrtf(squares / cols + 1e-5f);
  for (int j = 0; j < cols; ++j) {
    float unit = (x[i * cols + j] - mean) * scale;
    float shared = total / cols + unit * dot * scale / cols;
    out[i * width + j] = (dy[i * cols + j] * gain[j] - shared) * scale;
    out[i * width + cols + j] = dy[i * cols + j] * unit;
  }
}
