"""The Cortex-M cores: each one's value of @platforms//cpu and its compiler flags."""

CORES = {
    "cortex-m0": ("armv6-m", "-mcpu=cortex-m0"),
    "cortex-m0plus": ("armv6-m", "-mcpu=cortex-m0plus"),
    "cortex-m3": ("armv7-m", "-mcpu=cortex-m3"),
    "cortex-m4": ("armv7e-m", "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"),
    "cortex-m7": ("armv7e-m", "-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-sp-d16"),
    "cortex-m23": ("armv8-m", "-mcpu=cortex-m23"),
    "cortex-m33": ("armv8-m", "-mcpu=cortex-m33 -mfloat-abi=hard"),
    "cortex-m35p": ("armv8-m", "-mcpu=cortex-m35p -mfloat-abi=hard"),
    "cortex-m55": ("armv8-m", "-mcpu=cortex-m55 -mfloat-abi=hard"),
    "cortex-m85": ("armv8-m", "-march=armv8.1-m.main+mve.fp+fp.dp -mtune=cortex-m55 -mfloat-abi=hard"),
}
