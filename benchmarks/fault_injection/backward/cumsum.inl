ROW_FUNCTION void row(PARAMETERS, int i) {
  float later = 0.0f;
  for (int k = 0; k < cols; ++k) {
    int j = cols - 1 - k;
    later += dy[i * cols + j];
    out[i * width + j] = later * gain[j];
    out[i * width + cols + j] = later * x[i * cols + j];
  }
}
