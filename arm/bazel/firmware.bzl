"""arm_firmware: links a model with the runtime."""

load("//toolchains/cortex_m:firmware.bzl", "firmware")
load("//tools:macros.bzl", "cc_binary")

def arm_firmware(name, model, core = None, platform = None, srcs = [], deps = [], copts = [], linkopts = [], **kwargs):
    """Gives NAME.elf, which holds only the kernels that the model uses.

    Args:
      name: The firmware's name.
      model: An arm_model.
      core: Such as "cortex-m33". The default is the model's target, or cortex-m55 beside an NPU.
      platform: A platform of your own, in place of `core`.
      srcs: Your own program, which defines arm_aot_main and includes the model's header. The default is our runner.
      deps: As for cc_binary.
      copts: As for cc_binary.
      linkopts: As for cc_binary.
      **kwargs: Attributes that all rules have.
    """
    private = {"tags": ["manual"], "testonly": kwargs.get("testonly"), "visibility": ["//visibility:private"]}
    model = native.package_relative_label(model)
    if srcs:
        deps = deps + [model, Label("//arm/runtime:arm_aot"), Label("//arm/runtime:board")]
    else:
        embed, srcs = Label("//arm/engines:embed"), [name + ".model.cc"]
        deps = deps + [Label("//arm/runtime:embedded_runner")]
        native.genrule(
            name = name + ".embed",
            srcs = ["%s.pte" % model],
            outs = srcs,
            cmd = "$(execpath %s) $< $@" % embed,
            tools = [embed],
            **private
        )
    cc_binary(name = name + ".binary", srcs = srcs, copts = copts, linkopts = linkopts, deps = deps, **private)
    firmware(name, name + ".binary", core, platform or (None if core else "%s.platform" % model), **kwargs)
