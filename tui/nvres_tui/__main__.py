from nvres_tui.cli import main

main()
