import sys

from tokencx.cli import main

sys.exit(main())
