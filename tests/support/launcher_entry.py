"""`nvres-run` as a script for the zygote."""

from nvres.launch.cli import main

main()
