"""`python -m fedtypes` is the `fedtypes` command."""

import sys

from fedtypes.cli import main

sys.exit(main())
