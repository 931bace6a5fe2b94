from trunkline.cli.main import main

raise SystemExit(main())
