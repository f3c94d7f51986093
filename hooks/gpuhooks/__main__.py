import sys

from gpuhooks.cli.main import main

sys.exit(main())
