from trajstore._cli.main import main

raise SystemExit(main())
