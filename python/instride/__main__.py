"""`python -m instride`."""

from ._cli import main

raise SystemExit(main())
