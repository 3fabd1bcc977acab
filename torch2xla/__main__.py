from torch2xla.tools.cli import main

raise SystemExit(main())
