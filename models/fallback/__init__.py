"""Everything that imports transformers, which takes seconds. Import it only once a model turns out to need it."""

from vlm.models.fallback.packages import hide_broken_torchvision

hide_broken_torchvision()
