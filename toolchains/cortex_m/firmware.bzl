"""Builds a cc_binary for a microcontroller, whatever platform the rest of the build is for."""

def _platform_impl(_, attr):
    return {"//command_line_option:platforms": [attr.platform]}

_platform = transition(implementation = _platform_impl, inputs = [], outputs = ["//command_line_option:platforms"])

def _firmware_impl(ctx):
    ctx.actions.symlink(output = ctx.outputs.elf, target_file = ctx.file.binary)
    return [DefaultInfo(files = depset([ctx.outputs.elf]), runfiles = ctx.runfiles([ctx.outputs.elf]))]

_firmware = rule(
    _firmware_impl,
    attrs = {
        "binary": attr.label(cfg = _platform, allow_single_file = True, mandatory = True),
        "elf": attr.output(),
        "platform": attr.label(mandatory = True),
    },
)

def firmware(name, binary, core = None, platform = None, **kwargs):
    """Gives NAME.elf: `binary`, built for `core` ("cortex-m55") or for a `platform` of your own."""
    _firmware(name = name, binary = binary, elf = name + ".elf", platform = platform or Label(":" + core), **kwargs)
