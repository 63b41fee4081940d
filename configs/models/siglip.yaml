version: 1
description: Embeds images and text alike, for vlm search.
model: google/siglip-base-patch16-224
