import sys

from trainprobe_compat.command import main

sys.exit(main())
