from trajstore._app.cli import main

raise SystemExit(main())
