ROW_FUNCTION void row(PARAMETERS, int i) {
  for (int j = 0; j < cols; ++j) {
    float value = x[i * cols + j] * gain[j];
    float curve = tanhf(0.7978845608f * (value + 0.044715f * value * value * value));
    float inner = 0.7978845608f * (1.0f + 0.134145f * value * value);
    float slope = 0.5f * (1.0f + curve) + 0.5f * value * (1.0f - curve * curve) * inner;
    out[i * width + j] = dy[i * cols + j] * slope * gain[j];
    out[i * width + cols + j] = dy[i * cols + j] * slope * x[i * cols + j];
  }
}
