"""Exported ``mpc`` on an emulated Cortex-M4: flash, RAM, and the instructions of each step of a closed loop.

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import symlmg as sl

from . import pilots

GCC = ["arm-none-eabi-gcc", "-std=c99", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
#: Each instruction takes a nanosecond of the emulator's time, and the board's timer ticks at 25 MHz.
QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting", "-icount", "shift=0"]
INSTRUCTIONS_PER_TICK = 40

BOOT = """
void _start(void);
static void reset(void)
{
    *(volatile unsigned *)0xE000ED88 |= 0xFu << 20; /* Turn the floating-point unit on. */
    _start();
}
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20400000, reset};
"""
MEASURE = """
#include <stdio.h>
#include "pilot.h"
static const {real} states[][4] = {{{states}}};
static pilot_state state;
int main(void)
{{
    volatile unsigned *const timer = (unsigned *)0x40000000, *top;
    int unused = 8192;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    timer[2] = timer[1] = ~0u;
    timer[0] = 1;
    pilot_init(&state);
    for (unsigned t = 0; t < sizeof states / sizeof *states; ++t) {{
        {real} u[2];
        for (int i = 1; i <= 8192; ++i) top[-i] = 0xDEADBEEF;
        const unsigned begun = timer[1];
        const int status = pilot_step(&state, states[t], u);
        const unsigned ticks = begun - timer[1];
        for (unused = 8192; top[-unused] == 0xDEADBEEF; --unused) {{}}
        printf("%u %d %u %d %.9g %.9g\\n", ticks, 4 * unused, (unsigned)sizeof state, status, u[0], u[1]);
    }}
    return 0;
}}
"""


def emulated(folder: Path, sources: list[str], optimise: str = "-O2") -> str:
    """What a program prints on the emulated board. It must exit with zero."""
    (folder / "boot.c").write_text(BOOT)
    link = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm", "-o", "board.elf"]
    subprocess.run([*GCC, optimise, "boot.c", *sources, *link], cwd=folder, check=True)
    run = [*QEMU, "-kernel", "board.elf"]
    done = subprocess.run(run, cwd=folder, check=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    return done.stdout.decode()


def _flash(folder: Path, optimise: str) -> int:
    subprocess.run([*GCC, optimise, "-c", "pilot.c"], cwd=folder, check=True)
    sizes = subprocess.run(["arm-none-eabi-size", "pilot.o"], cwd=folder, check=True, capture_output=True).stdout
    return sum(map(int, sizes.splitlines()[1].split()[:2]))


def measure(name: str, system: object, controller: sl.RecedingController, start: np.ndarray) -> None:
    states = pilots.visited(system, controller, start)
    reference = controller.fresh()
    expected, rows = np.array([reference(x) for x in states]), ", ".join(map(str, states.tolist()))
    for dtype, real in (("float32", "float"), ("float64", "double")):
        with tempfile.TemporaryDirectory() as made:
            folder = Path(made)
            sl.export(controller, folder / "pilot.c", dtype=dtype)
            listed = rows.replace("[", "{").replace("]", "}")
            (folder / "main.c").write_text(MEASURE.format(real=real, states=listed))
            flash = _flash(folder, "-O2")
            found = np.loadtxt(emulated(folder, ["pilot.o", "main.c"]).splitlines())
        counts, (_, stack, state, status) = INSTRUCTIONS_PER_TICK * found[:, 0], found[:, :4].max(axis=0)
        print(
            f"{name}, {dtype}: flash {flash / 1e3:.1f} kB besides libm, state {state / 1e3:.1f} kB, stack "
            f"{stack / 1e3:.1f} kB; instructions: first step {counts[0]:,.0f}, then mean {counts[1:].mean():,.0f} and "
            f"most {counts[1:].max():,.0f}; worst status {status:.0f}, error {abs(found[:, 4:] - expected).max():.0e}"
        )


def run() -> None:
    measure("4 states with limits", *pilots.point(), pilots.POINT_START)
    measure("a car among posts", *pilots.car(), pilots.CAR_START)
