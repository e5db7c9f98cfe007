"""Files that other programs wrote, as people really save them."""
