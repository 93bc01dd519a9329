"""Problems and solutions as text: finding problems (`catalog`, `formats/`), their `workloads` and
`files`, reading `source`, and finding code in `replies`. Nothing here imports torch.
"""
