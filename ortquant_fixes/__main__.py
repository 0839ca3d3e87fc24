"""`python -m ortquant_fixes` is the `ortquant-fixes` command."""

import sys

from ortquant_fixes.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
