"""The commands of each NPU: by code, the name and the bits of the parameter that are not reserved.

All but NPU_OP_* set a register.
"""

Encoding = dict[int, tuple[str, int]]

WIDE = 0x4000  # In a code: a second word follows, which is the low 32 bits of the parameter.
_ADDRESS = 0xFF_FFFF_FFFF
_LENGTH = 0xFFFF_FFF0


def _from(code: int, **masks: int) -> Encoding:
    """Commands whose codes follow each other."""
    return dict(enumerate(masks.items(), code))


def _feature_map(name: str, short: int, wide: int) -> Encoding:
    fields = _from(short + 10, WIDTH0_M1=0xFFFF, HEIGHT0_M1=0xFFFF, HEIGHT1_M1=0xFFFF) | _from(short + 15, REGION=7)
    fields |= _from(wide, BASE0=_ADDRESS, BASE1=_ADDRESS, BASE2=_ADDRESS, BASE3=_ADDRESS)
    fields |= _from(wide + 4, STRIDE_X=_ADDRESS, STRIDE_Y=_ADDRESS, STRIDE_C=_ADDRESS)
    return {code: (f"{name}_{field}", mask) for code, (field, mask) in fields.items()}


_SHARED = {
    **_from(0x000, NPU_OP_STOP=0xFFFF, NPU_OP_IRQ=0xFFFF),
    **_from(0x003, NPU_OP_DEPTHWISE=0),
    **_from(0x005, NPU_OP_POOL=7, NPU_OP_ELEMENTWISE=0x3F),
    **_from(0x010, NPU_OP_DMA_START=0),
    **_from(0x013, NPU_OP_PMU_MASK=1),
    **_from(0x100, IFM_PAD_TOP=0x7F, IFM_PAD_LEFT=0x7F, IFM_PAD_RIGHT=0xFF, IFM_PAD_BOTTOM=0xFF, IFM_DEPTH_M1=0xFFFF),
    **_from(0x107, IFM_UPSCALE=3),
    **_from(0x109, IFM_ZERO_POINT=0xFFFF),
    **_from(0x111, OFM_WIDTH_M1=0xFFFF, OFM_HEIGHT_M1=0xFFFF, OFM_DEPTH_M1=0xFFFF),
    **_from(0x118, OFM_ZERO_POINT=0xFFFF),
    **_from(0x120, KERNEL_WIDTH_M1=0xFFFF, KERNEL_HEIGHT_M1=0xFFFF, KERNEL_STRIDE=0x27F),
    **_from(0x126, ACTIVATION_MIN=0xFFFF, ACTIVATION_MAX=0xFFFF, WEIGHT_REGION=7, SCALE_REGION=7),
    **_from(0x189, IFM2_ZERO_POINT=0xFFFF),
    **_from(0x4020, WEIGHT_BASE=_ADDRESS, WEIGHT_LENGTH=_LENGTH, SCALE_BASE=_ADDRESS, SCALE_LENGTH=0xF_FFF0),
    **_from(0x4030, DMA0_SRC=_ADDRESS, DMA0_DST=_ADDRESS, DMA0_LEN=_ADDRESS),
    **_from(0x4090, WEIGHT1_BASE=_ADDRESS, WEIGHT1_LENGTH=_LENGTH),
    **_feature_map("IFM", 0x100, 0x4000),
    **_feature_map("OFM", 0x110, 0x4010),
    **_feature_map("IFM2", 0x180, 0x4080),
}

U55 = _SHARED | {  # And the U65.
    **_from(0x002, NPU_OP_CONV=0),
    **_from(0x011, NPU_OP_DMA_WAIT=1, NPU_OP_KERNEL_WAIT=3),
    **_from(0x105, IFM_PRECISION=0xC34D),
    **_from(0x10D, IFM_IB_END=0x3F),
    **_from(0x114, OFM_PRECISION=0xC147, OFM_BLK_WIDTH_M1=0x3F, OFM_BLK_HEIGHT_M1=0x1F, OFM_BLK_DEPTH_M1=0x7F),
    **_from(0x123, PARALLEL_MODE=1, ACC_FORMAT=3, ACTIVATION=0x701F),
    **_from(0x12D, AB_START=0x3F),
    **_from(0x12F, BLOCKDEP=3, DMA0_SRC_REGION=0x107, DMA0_DST_REGION=0x107),
    **_from(0x180, IFM2_BROADCAST=0xC7, IFM2_SCALAR=0xFFFF),
    **_from(0x185, IFM2_PRECISION=0x4D),
    **_from(0x18D, IFM2_IB_START=0x3F),
    **_from(0x4024, OFM_SCALE=0x3F_FFFF_FFFF, OPA_SCALE=0x3F_FFFF_FFFF, OPB_SCALE=0xFFFF),
    **_from(0x4092, SCALE1_BASE=_ADDRESS, SCALE1_LENGTH=0xF_FFF0),
}

U85 = _SHARED | {
    **_from(0x002, NPU_OP_CONV=1),
    **_from(0x007, NPU_OP_RESIZE=3),
    **_from(0x011, NPU_OP_DMA_WAIT=3, NPU_OP_KERNEL_WAIT=1),
    **_from(0x105, IFM_PRECISION=0xC04D),
    **_from(0x108, IFM_BROADCAST=0xF),
    **_from(0x114, OFM_PRECISION=0xFF47, OFM_BLK_WIDTH_M1=0x7F, OFM_BLK_HEIGHT_M1=0x7F, OFM_BLK_DEPTH_M1=0x3FF),
    **_from(0x124, ACC_FORMAT=0x771, ACTIVATION=0x10FF),
    **_from(0x12A, RESIZE_X_SCALE_N_M1=0x7FF, RESIZE_Y_SCALE_N_M1=0x7FF, RESIZE_X_OFFSET=0xFFF, RESIZE_Y_OFFSET=0xFFF),
    **_from(0x12E, WEIGHT_FORMAT=0x11, BLOCKDEP=7, DMA0_SRC_REGION=0xF07, DMA0_DST_REGION=0x907),
    **_from(0x132, DMA0_SIZE0=0xFFFF, DMA0_SIZE1=0xFFFF, DMA0_IDX_REGION=7),
    **_from(0x180, IFM2_BROADCAST=0xF),
    **_from(0x185, IFM2_PRECISION=0xC04D),
    **_from(0x4024, OFM_SCALE=0xE7FF_7FFF_FFFF, IFM_SCALE=0x27FF_7FFF_FFFF, IFM2_SCALE=0x27FF_7FFF_FFFF),
    **_from(0x4027, OP_SCALAR=0xFFFF_FFFF),
    **_from(0x4033, DMA0_SRC_STRIDE0=_ADDRESS, DMA0_SRC_STRIDE1=_ADDRESS),
    **_from(0x4035, DMA0_DST_STRIDE0=_ADDRESS, DMA0_DST_STRIDE1=_ADDRESS),
    **_from(0x4037, DMA0_IDX=_ADDRESS, DMA0_IDX_MAX=0x7FFF_FFFF, DMA0_IDX_SKIP1=_ADDRESS),
    **_from(0x4092, WEIGHT2_BASE=_ADDRESS, WEIGHT2_LENGTH=_LENGTH, WEIGHT3_BASE=_ADDRESS, WEIGHT3_LENGTH=_LENGTH),
    **_from(0x4096, RESIZE_X_STEP=0x7FFF_07FF_07FF, RESIZE_Y_STEP=0x7FFF_07FF_07FF),
    **_from(0x4100, NPU_OP_BRANCH=0x1_FFFF_FFFF),
}
