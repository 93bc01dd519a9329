"""What this machine has and lacks, and how to get it.

examination.py runs each check.py of host.py, compilers.py and software.py, for which probe.py
asks torch. It then grades each backend's example.
"""
