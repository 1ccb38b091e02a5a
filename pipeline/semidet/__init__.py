"""Semi-supervised object detection: DVC stages around MMDetection detectors."""

import os

# Both libraries call home unless told not to before they are imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
