"""arm_model_test: holds a model to limits on accuracy, cycles and memory."""

load("//tools:macros.bzl", "py_program_test")
load(":model.bzl", "ArmModelInfo", "run_compiler")

def _report_impl(ctx):
    model = ctx.attr.model[ArmModelInfo]
    pte, report = model.pte, model.report
    if ctx.files.test_data:
        pte, report = [ctx.actions.declare_file(ctx.label.name + ending) for ending in (".pte", ".json")]
        arguments = ["--test_data=" + file.path for file in ctx.files.test_data]
        run_compiler(ctx, model, [pte, report], arguments, ctx.files.test_data)
    return [DefaultInfo(files = depset([report, pte, model.pte]))]

_report = rule(_report_impl, attrs = {
    "model": attr.label(providers = [ArmModelInfo], mandatory = True),
    "test_data": attr.label_list(allow_files = True),
})

def arm_model_test(
        name,
        model,
        test_data = [],
        min_sqnr = None,
        min_top1_accuracy = None,
        min_top1_agreement = None,
        max_cycles = None,
        max_ram_bytes = None,
        max_flash_bytes = None,
        max_cpu_ops = None,
        size = "small",
        **kwargs):
    """Fails if the model breaks a limit, and says by how much and which layers cost most.

    Args:
      name: The test's name.
      model: An arm_model.
      test_data: Files of held-out samples. Without them, accuracy is that on the calibration samples.
      min_sqnr: Of the worst output against the float model, in dB.
      min_top1_accuracy: From 0 to 1, on labelled `test_data`.
      min_top1_agreement: From 0 to 1, with the float model.
      max_cycles: Vela's estimate.
      max_ram_bytes: All the RAM that the program needs, with the weights that the memory mode puts in SRAM.
      max_flash_bytes: The size of the .pte.
      max_cpu_ops: How many operators may stay on the CPU.
      size: As for any test.
      **kwargs: Attributes that all tests have.
    """
    limits = {
        "max_cpu_ops": max_cpu_ops,
        "max_cycles": max_cycles,
        "max_flash_bytes": max_flash_bytes,
        "max_ram_bytes": max_ram_bytes,
        "min_sqnr": min_sqnr,
        "min_top1_accuracy": min_top1_accuracy,
        "min_top1_agreement": min_top1_agreement,
    }
    arguments = ["--%s=%s" % pair for pair in limits.items() if pair[1] != None]
    if not arguments:
        fail("%s: give at least one limit: %s" % (name, ", ".join(limits)))
    report, main = name + ".report", Label(":limits.py")
    _report(name = report, model = model, test_data = test_data, tags = ["manual"], testonly = True)
    py_program_test(
        name = name,
        size = size,
        srcs = [main],
        main = main,
        args = arguments + ["$(rootpaths :%s)" % report],
        data = [report],
        **kwargs
    )
