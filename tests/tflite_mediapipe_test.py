"""MediaPipe's detectors, segmenters and landmark models, from their float files."""

import pytest

from arm.testing.tflite_models import compile_mediapipe

MODELS = """
    face_detection_full_range_sparse face_detection_short_range face_landmark hand_landmark_full hand_landmark_lite
    hand_recrop iris_landmark palm_detection_full palm_detection_lite pose_detection selfie_segmentation
    selfie_segmentation_landscape
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS.split())
def test_it_passes_its_check(name):
    report = compile_mediapipe(name, "ethos-u55-128").report
    print(name, report["precision"], report["sqnr_db"], len(report["cpu_ops"]))
    assert report["sqnr_db"] >= 15 and not report["cpu_ops"]
