"""Finding, checking, augmenting and loading images with their masks."""
