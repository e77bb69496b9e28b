from moesaic.cluster.cli import main

main()
