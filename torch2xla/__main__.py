from torch2xla.cli import main

raise SystemExit(main())
