"""Made-up profiles, on a device with an H200's shape."""

from kettle.judge.tasks.profile.kernel_hints import bound_of, occupancy_of
from kettle.records.analysis import KernelTime, Launch, Profile
from kettle.records.device import GpuSpecs
from kettle.records.roofline import Ceilings, Floor

H200 = GpuSpecs(
    compute_capability="9.0",
    multiprocessors=132,
    max_threads_per_multiprocessor=2048,
    max_blocks_per_multiprocessor=32,
    max_threads_per_block=1024,
    registers_per_multiprocessor=65536,
    shared_bytes_per_multiprocessor=228 * 1024,
    shared_bytes_per_block=227 * 1024,
    l2_bytes=60 * 2**20,
    warp_size=32,
    clock_mhz=1980,
    peak_bandwidth_gb_s=4800,
)
CEILINGS = Ceilings(
    dram_gb_s=4000, l2_gb_s=6000, fp32_tflops=50, half_tflops=800, launch_floor_us=1.2
)


def launch_of(blocks=4096, threads=256, registers=32, shared_bytes=0):
    return Launch(
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        registers=registers,
        shared_bytes=shared_bytes,
        local_bytes=0,
    )


def kernel_of(time_us, **fields):
    usual = {"name": "mine(float*)", "own": True, "launches": 1, "launch": launch_of()}
    kernel = KernelTime(time_us=time_us, **usual | fields)
    derived = {
        "bound": bound_of(kernel, CEILINGS.launch_floor_us),
        "occupancy": occupancy_of(kernel.launch, H200),
    }
    return kernel.model_copy(update=derived)


def floor_of(least_bytes, operations=0, peak_tflops=CEILINGS.fp32_tflops):
    times_us = {
        "launch": CEILINGS.launch_floor_us,
        "memory": least_bytes / CEILINGS.dram_gb_s / 1e3,
        "compute": operations / peak_tflops / 1e6,
    }
    return Floor(
        time_us=max(times_us.values()),
        binds=max(times_us, key=times_us.get),
        least_bytes=least_bytes,
        bytes_declared=True,
        operations=operations,
        peak_tflops=peak_tflops,
        ceilings=CEILINGS,
    )


def profile_of(time_us, floor=None, kernels=None, method="cupti_held", **of_one_kernel):
    return Profile(
        method=method,
        time_us=time_us,
        time_ci_us=(time_us * 0.998, time_us * 1.002),
        floor=floor,
        kernels=kernels or (kernel_of(time_us, **of_one_kernel),),
    )
