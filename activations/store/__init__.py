"""Keep results on disk, and know when they may be reused."""
