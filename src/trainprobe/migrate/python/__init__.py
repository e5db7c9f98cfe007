"""Python source: `examining.py` runs the rules on the `tree.py` of what `prefilter.py` keeps."""
