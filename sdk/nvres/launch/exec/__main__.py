from nvres.launch.exec.cli import main

main()
