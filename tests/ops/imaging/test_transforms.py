import numpy as np
from support.differential import Row, floats, integers, ordered, rejected, table, values

from tensorkiln.dtypes import BF16, F16, F32, F64, FLOATS, I32, I64, U8

ALIGNMENTS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
RESIZES = ["ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"]
KERNELS = ["lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"]
IMAGE = floats(2, 5, 7, 3)
SIZES = [[10, 14], [3, 4], [1, 1], [5, 7], [5, 20], [13, 2], [20, 7], [15, 56]]
SPOILED = IMAGE.copy()
SPOILED[0, 1, 1, 0], SPOILED[1, 4, 6, 1] = np.nan, np.inf

test_resize = table(
    *(Row(op, IMAGE, size, **alignment) for op in RESIZES for size in SIZES for alignment in ALIGNMENTS),
    *(Row("ResizeArea", IMAGE, size, align_corners=align) for size in SIZES for align in (False, True)),
    *(Row(op, floats(1, 1, 1, 2), [3, 2], align_corners=True) for op in [*RESIZES, "ResizeArea"]),
    *(Row(op, values(1, 3, 4, 2, dtype=t), [5, 3]) for op in [*RESIZES, "ResizeArea"] for t in (U8, I64, F16, F64)),
    *(Row(op, SPOILED, [8, 5]) for op in [*RESIZES, "ResizeArea"]),
    *(Row("ResizeBilinear", SPOILED, size, half_pixel_centers=True) for size in ([5, 7], [5, 6], [10, 14])),
    *(Row(op, floats(0, 2, 2, 1), [3, 3]) for op in RESIZES),
    *(Row(op, floats(1, 49, 98, 1), [21, 91], **alignment) for op in RESIZES for alignment in ALIGNMENTS),
    Row("ResizeArea", floats(1, 1, 5, 2), [3, 3], align_corners=True),
    Row("ResizeArea", floats(1, 50, 40, 2), [3, 4]),
    rejected("ResizeBilinear", IMAGE, [0, 2]),
    rejected("ResizeBilinear", IMAGE, [2]),
    rejected("ResizeBilinear", IMAGE[0], [2, 2]),
    rejected("ResizeBilinear", floats(1, 0, 2, 1), [2, 2]),
    rejected("ResizeBicubic", floats(1, 2, 2, 0), [2, 2]),
    rejected("ResizeNearestNeighbor", IMAGE, [2, 2], align_corners=True, half_pixel_centers=True),
)

test_resize_gradients = table(
    *(
        Row(op, floats(2, *size, 3), original, **alignment)
        for op, original in zip([f"{op}Grad" for op in RESIZES], [IMAGE, [5, 7], IMAGE])
        for size in ([30, 9], [2, 3], [5, 7])
        for alignment in ALIGNMENTS
    ),
    *(Row("ResizeBilinearGrad", floats(2, 4, 9, 3), IMAGE.astype(t), tolerance=1e-2) for t in (F16, BF16, F64)),
    Row("ResizeNearestNeighborGrad", integers(1, 4, 6, 1), [2, 2]),
    rejected("ResizeBilinearGrad", floats(4, 9, 3), IMAGE),
)

test_scale_and_translate = table(
    *(
        Row("ScaleAndTranslate", IMAGE, size, scale, shift, kernel_type=kernel, antialias=antialias, _literals=known)
        for kernel in KERNELS
        for known in ([], [2, 3])
        for size, scale, shift, antialias in [
            ([10, 3], [2, 3 / 7], [0, 0], True),
            ([4, 9], [0.6, 1.1], [1.3, -2.1], True),
            ([2, 3], [0.4, 0.5], [0, 0], False),
        ]
    ),
    Row("ScaleAndTranslate", integers(1, 40, 30, 1, dtype=U8), [4, 5], [0.1, 1 / 6], [0, 0]),
    Row("ScaleAndTranslate", SPOILED, [4, 9], [0.8, 9 / 7], [0, 0], kernel_type="triangle"),
    *(
        Row("ScaleAndTranslateGrad", floats(2, 4, 9, 3), IMAGE, [0.6, 1.1], [1.3, -2.1], _literals=x)
        for x in ([], [2, 3])
    ),
    rejected("ScaleAndTranslate", IMAGE, [2, 2], [1, 1], [0, 0], kernel_type="sinc"),
    rejected("ScaleAndTranslate", IMAGE, [2, 2], [0, 1], [0, 0]),
    rejected("ScaleAndTranslate", IMAGE, [2, 2], [1], [0, 0]),
)

BOXES = np.concatenate([[[0, 0, 1, 1], [1, 1, 0, 0], [0.1, 0.3, 1, 1]], floats(5, 4, low=-0.3, high=1.3)], dtype=F32)
OWNERS = integers(8, low=0, high=2)

test_crop_and_resize = table(
    *(
        Row("CropAndResize", IMAGE, BOXES, OWNERS, size, method=method, extrapolation_value=9.0)
        for size in ([1, 1], [3, 4], [12, 1], [14, 23])
        for method in ("bilinear", "nearest")
    ),
    Row("CropAndResize", values(2, 5, 7, 1, dtype=U8), BOXES, OWNERS, [2, 3]),
    Row("CropAndResize", IMAGE, floats(0, 4), integers(0), [2, 3]),
    *(
        Row("CropAndResizeGradImage", floats(8, 3, 4, 3), BOXES, OWNERS, [2, 5, 7, 3], method=method, T=F32)
        for method in ("bilinear", "nearest")
    ),
    *(Row("CropAndResizeGradImage", floats(8, n, 1, 20), BOXES, OWNERS, [2, 1, 7, 20], T=F32) for n in (1, 5)),
    Row("CropAndResizeGradImage", floats(0, 3, 4, 3), floats(0, 4), integers(0), [2, 5, 7, 3], T=F32),
    *(Row("CropAndResizeGradBoxes", floats(8, n, 4, 3), IMAGE, BOXES, OWNERS, tolerance=1e-4) for n in (1, 3)),
    rejected("CropAndResize", IMAGE, BOXES, OWNERS + 1, [2, 2]),
    rejected("CropAndResize", IMAGE, BOXES, OWNERS[1:], [2, 2]),
    rejected("CropAndResize", IMAGE, BOXES, OWNERS, [0, 2]),
    rejected("CropAndResize", IMAGE, [[0, 0, np.inf, 1]], [0], [2, 2]),
)

WARPS = np.array([[0.8, -0.6, 1.5, 0.6, 0.8, -9, 0, 0], [3, 0.1, -15, 0.2, 2.5, 1, -0.25, 0.01]], F32)

test_projective_transforms = table(
    *(
        Row("ImageProjectiveTransformV3", image, WARPS, [6, 9], 3.0, interpolation=interpolation, fill_mode=mode)
        for image in (IMAGE, integers(2, 1, 4, 1, dtype=I32, high=99))
        for interpolation in ("NEAREST", "BILINEAR")
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ),
    Row("ImageProjectiveTransformV2", IMAGE, WARPS[1:], [4, 4], interpolation="BILINEAR"),
    rejected("ImageProjectiveTransformV2", IMAGE, WARPS[:, :7], [4, 4], interpolation="BILINEAR"),
)

ZERO_FILL = {"uniform_noise": False, "noise": "zero"}
AT_CORNERS = {"centered": False, "normalized": False}
CORNERS = np.array([[0, 0], [11, 15], [-3, 22], [15, -4]], F32)

test_glimpses = table(
    *(
        Row(op, IMAGE, [3, 4], floats(2, 2) * reach, centered=centered, normalized=normalized, **ZERO_FILL)
        for op in ("ExtractGlimpse", "ExtractGlimpseV2")
        for centered in (False, True)
        for normalized, reach in [(False, 2), (True, 0.4)]
    ),
    *(
        Row("ExtractGlimpseV2", floats(4, 20, 40, channels), [9, 25], CORNERS, **AT_CORNERS, **ZERO_FILL)
        for channels in (1, 3, 20)
    ),
    Row("ExtractGlimpseV2", floats(2, 20, 40, 3), [9, 25], CORNERS[:2], **AT_CORNERS),
    Row("ExtractGlimpseV2", IMAGE, [0, 2], np.full((2, 2), 9, F32)),
    Row("ExtractGlimpseV2", IMAGE, [2, 2], np.zeros((2, 2), F32)),
    rejected("ExtractGlimpseV2", IMAGE, [2, 2], floats(3, 2)),
)

COLORS = np.concatenate([floats(1, 40, 3, low=0, high=1), integers(1, 40, 3, low=0, high=3) / 2], dtype=F32)

test_colors = table(
    *(Row(op, COLORS.astype(t)) for op in ("RGBToHSV", "HSVToRGB") for t in ordered(FLOATS)),
    *(Row(op, x) for op in ("RGBToHSV", "HSVToRGB") for x in (IMAGE, floats(3), floats(0, 3))),
    *(Row("AdjustHue", x, delta) for x in (COLORS, IMAGE) for delta in (0.0, 0.3, -0.9, 2.25)),
    *(Row("AdjustSaturation", x, scale) for x in (COLORS, IMAGE) for scale in (0.0, 0.4, 3.0, -1.0)),
    *(Row("AdjustContrastv2", x, 1.7) for x in (COLORS, IMAGE, floats(2, 1, 2, 3, 4), floats(0, 2, 2))),
    rejected("RGBToHSV", floats(2, 4)),
    rejected("AdjustHue", floats(2, 3), 0.5),
    rejected("AdjustSaturation", IMAGE, [0.5]),
    rejected("AdjustContrastv2", floats(2, 3), 0.5),
)


test_retired_contrast = table(Row("AdjustContrast", IMAGE, 1.5, -9.0, 9.0, like=Row("AdjustContrastv2", IMAGE, 1.5)))
