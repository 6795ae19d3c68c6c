/* QEMU's mps3-an547: a Cortex-M55, as in the Corstone-300. */
MEMORY {
  CODE : ORIGIN = 0x00000000, LENGTH = 512K
  STACK : ORIGIN = 0x20000000, LENGTH = 512K
  CONSTANTS : ORIGIN = 0x60000000, LENGTH = 256M
  DATA : ORIGIN = 0x70000000, LENGTH = 256M
  ARENA : ORIGIN = 0x80000000, LENGTH = 512M
}

__fpgaio = 0x49302000;
__nanoseconds_per_tick = 50;
__ticks_per_centisecond = 200000;
