"""Confined processes. `sandbox` starts them through the `fork_server`, each under a `supervisor`.

`confine` applies a `policy` in layers: `namespaces`, `landlock` and `seccomp`. The judge holds a
`process`, and talks to it over a `channel`. What this host has is in `system_paths`, `host_limits`
and `mounts`.
"""
