"""An emulated gfx1151 or gfx1150, under the real HIP run time. See docs/dev/emulator.md."""
