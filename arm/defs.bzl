"""The public rules. docs/bazel.md describes them."""

load("//arm/bazel:firmware.bzl", _arm_firmware = "arm_firmware")
load("//arm/bazel:model.bzl", _arm_model = "arm_model")
load("//arm/bazel:model_test.bzl", _arm_model_test = "arm_model_test")

arm_firmware = _arm_firmware
arm_model = _arm_model
arm_model_test = _arm_model_test
