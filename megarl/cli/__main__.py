import sys

from megarl.cli.main import main

sys.exit(main())
