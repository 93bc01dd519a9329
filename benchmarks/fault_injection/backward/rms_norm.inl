ROW_FUNCTION void row(PARAMETERS, int i) {
  float squares = 0.0f;
  float dot = 0.0f;
  for (int j = 0; j < cols; ++j) {
    squares += x[i * cols + j] * x[i * cols + j];
    dot += x[i * cols + j] * dy[i * cols + j] * gain[j];
  }
  float scale = 1.0f / sqrtf(squares / cols + 1e-6f);
  float along = dot * scale / cols;
  for (int j = 0; j < cols; ++j) {
    float unit = x[i * cols + j] * scale;
    out[i * width + j] = (dy[i * cols + j] * gain[j] - unit * along) * scale;
    out[i * width + cols + j] = dy[i * cols + j] * unit;
  }
}
