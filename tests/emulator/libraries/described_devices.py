"""Devices as cuDNN describes them in JSON, so that it can plan without one. None was dumped from a real card."""

from typing import Any, NamedTuple


class _Card(NamedTuple):
    name: str
    multiprocessors: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    shared_kib_per_block: int
    l2_mib: int
    memory_gib: int
    clock_mhz: int
    memory_clock_mhz: int


CARDS = {
    75: _Card("Tesla T4", 40, 1024, 16, 64, 4, 15, 1590, 5001),
    80: _Card("NVIDIA A100-SXM4-40GB", 108, 2048, 32, 163, 40, 40, 1410, 1215),
    89: _Card("NVIDIA L4", 58, 1536, 24, 99, 48, 22, 2040, 6251),
    90: _Card("NVIDIA H100 80GB HBM3", 132, 2048, 32, 227, 50, 79, 1980, 2619),
    120: _Card("NVIDIA GeForce RTX 5090", 170, 1536, 24, 99, 96, 31, 2407, 14001),
}


def describe(architecture: int) -> dict[str, Any]:
    card = CARDS[architecture]
    return {
        "deviceVer": architecture * 10,
        "deviceName": card.name,
        "driverVer": 13000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
        "multiProcessorCount": card.multiprocessors,
        "maxThreadsPerSM": card.threads_per_multiprocessor,
        "maxCtasPerSM": card.blocks_per_multiprocessor,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlocksPerCluster": 8 if architecture >= 90 else 0,
        "supportCoopLaunch": 1,
        "maxSharedMemoryPerBlock": 48 << 10,
        "maxSharedMemoryPerBlockOptin": card.shared_kib_per_block << 10,
        "reservedSharedMemoryPerBlock": 1024 if architecture >= 80 else 0,
        "oversizedSharedMemoryPerBlock": 0,
        "l2CacheSize": card.l2_mib << 20,
        "totalGlobalMem": card.memory_gib << 30,
        "memoryBusWidth": 0,
        "smClockRateKHz": card.clock_mhz * 1000,
        "memClockRateKHz": card.memory_clock_mhz * 1000,
    }
