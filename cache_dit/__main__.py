import sys

from cache_dit.cli import main

sys.exit(main())
