"""An emulated gfx1151 or gfx1150, under the real HIP run time. docs/emulator.md describes it."""
