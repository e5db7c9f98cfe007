"""`trainprobe train`, under the name that MindSpore Transformers gives its script."""

import pathlib
import sys

if __name__ == "__main__":
    sys.path.append(str(pathlib.Path(__file__).resolve().parent / "src"))  # for a clone that is not installed
    from trainprobe.cli.main import main

    sys.exit(main(["train", "--as-mindformers", *sys.argv[1:]]))
