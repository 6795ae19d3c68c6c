"""Rules that list and trim the runfiles of a program."""

def _runfiles_list_impl(ctx):
    files = ctx.attr.program[DefaultInfo].default_runfiles.files.to_list()
    output = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(output, "\n".join([file.short_path for file in files]))
    runfiles = ctx.runfiles([output]).merge(ctx.attr.program[DefaultInfo].default_runfiles)
    return [DefaultInfo(files = depset([output]), runfiles = runfiles)]

runfiles_list = rule(
    _runfiles_list_impl,
    doc = "Names a program's runfiles, for a test whose own runfiles hold more than those.",
    attrs = {"program": attr.label(mandatory = True)},
)

def _trimmed_binary_impl(ctx):
    binary = ctx.attr.binary[DefaultInfo]
    patterns = [pattern.partition("*") for pattern in ctx.attr.without]
    kept = [
        file
        for file in binary.default_runfiles.files.to_list()
        if not any([part in file.path and file.path.endswith(ending) for part, _, ending in patterns])
    ]
    executable = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.symlink(output = executable, target_file = binary.files_to_run.executable, is_executable = True)
    links = {"root_symlinks": binary.default_runfiles.root_symlinks, "symlinks": binary.default_runfiles.symlinks}
    return [DefaultInfo(executable = executable, runfiles = ctx.runfiles(kept, **links))]

trimmed_binary = rule(
    _trimmed_binary_impl,
    doc = "The same program with fewer runfiles.",
    attrs = {
        "binary": attr.label(executable = True, cfg = "target", mandatory = True),
        "without": attr.string_list(doc = "Each is a part of a path, and optionally * and the path's ending."),
    },
    executable = True,
)
