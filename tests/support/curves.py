"""Programs of our own making, for the simulator to play."""

CLOCKS = range(600, 1981, 60)
# The parts of its time that follow the clock and that wait for memory, side by side; the part
# that is the host's; and its activities of the pipes and of memory at the top clock.
PROGRAMS = {
    "compute": (1.0, 0.3, 0.0, 0.7, 0.2),
    "memory": (0.45, 1.0, 0.0, 0.08, 0.85),
    "mixed": (0.6, 0.7, 0.3, 0.25, 0.4),
    "faint": (0.5, 0.1, 0.5, 0.004, 0.004),
}


def table():
    lines = ["workload,clock_mhz,time_s,power_w,tensor_active,fp32_active,dram_active,sm_active"]
    for name, (sm_s, memory_s, host_s, pipe, dram) in PROGRAMS.items():
        for mhz in CLOCKS:
            clock = mhz / CLOCKS[-1]
            time = max(sm_s / clock, memory_s) + host_s
            busy = pipe / time / clock
            volts = max(0.72, 0.3 + 0.7 * clock)
            watts = 80 + (120 + 560 * busy) * clock * volts**2 + 150 * dram / time
            lines.append(
                f"{name},{mhz},{time},{watts},{0.8 * busy},{0.2 * busy},{dram / time},0.95"
            )
    return "\n".join(lines) + "\n"
