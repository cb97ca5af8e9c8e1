import sys

from vacua.cli import main

sys.exit(main())
