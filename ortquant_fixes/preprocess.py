"""`python -m ortquant_fixes.preprocess IN OUT`"""

import sys

from ortquant_fixes.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["preprocess", *sys.argv[1:]]))
