import sys

from tffdp.cli import main

sys.exit(main())
