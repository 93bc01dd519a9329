"""What judge and worker share: messages (`protocol`, `replies`), nested values (`tree`), the shared
memory that holds their tensors (`arena`, `driver`), and element-wise helpers (`elements`).
"""
