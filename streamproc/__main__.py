from streamproc._cli import main

raise SystemExit(main())
